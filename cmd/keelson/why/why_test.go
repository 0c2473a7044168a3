package why

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"

	"keelson/internal/diagnosis"
)

// daemons answers each path with its reports, from every node but "down".
type daemons struct {
	names   []string
	replies map[string][]diagnosis.Report
}

func (daemons) namespace() string                                 { return "shop" }
func (d daemons) nodes(context.Context, target) ([]string, error) { return d.names, nil }
func (d daemons) get(ctx context.Context, node, path string) ([]byte, error) {
	if node == "hung" {
		<-ctx.Done()
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if node == "down" {
		return nil, errors.New("node down: no route")
	}
	return json.Marshal(d.replies[path])
}

func execute(t *testing.T, from source, colour bool, args ...string) (string, error) {
	c := newCommand(false)
	if err := c.flags.Parse(args); err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	err := c.run(t.Context(), from, colour, &out)
	return out.String(), err
}

func stuck() diagnosis.Report {
	started := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	return diagnosis.Report{
		Kind: "Pod", Namespace: "shop", Name: "web", Node: "n1", Status: "Pending",
		Problem: &diagnosis.Problem{Step: "volume data", Summary: "it cannot mount its volumes", Cause: "no driver", Remedy: "start it", Log: []string{"one", "two"}},
		Steps: []diagnosis.Step{
			{Name: "admission", State: diagnosis.Done, Started: started, Seconds: 0.002},
			{Name: "volumes", State: diagnosis.Failed, Parts: []diagnosis.Step{{Name: "volume data", State: diagnosis.Failed, Started: started, Seconds: 61, Note: "no driver"}}},
		},
	}
}

func one(r diagnosis.Report) daemons {
	return daemons{[]string{"n1"}, map[string][]diagnosis.Report{"/why/pods/shop/web": {r}, "/why/pods": {r}, "/why/pods/shop": {r}, "/why/services/shop": {{Name: "api"}}}}
}

func TestTheCauseComesFirstAndTheBlockingStepIsMarked(t *testing.T) {
	got, err := execute(t, one(stuck()), false, "why", "web")
	want := `Pod shop/web on n1 is Pending: it cannot mount its volumes.
  Cause:  no driver
  Remedy: start it
  Log:    | one
          | two

  STEP            STATE    TIME   NOTE
  admission       done     2ms
  volumes         failed
>   volume data   failed   1m1s   no driver
`
	if err != nil || got != want {
		t.Errorf("got %v and\n%s\nwant\n%s", err, got, want)
	}
	if coloured, _ := execute(t, one(stuck()), true, "why", "web"); strings.NewReplacer(red, "", plain, "").Replace(coloured) != want || coloured == want {
		t.Errorf("with colour:\n%q", coloured)
	}
}

// This is the promise to scripts. Add fields; never change these.
func TestJSONKeepsItsNames(t *testing.T) {
	r := stuck()
	r.Steps, r.Problem.RetryAt = r.Steps[:1], r.Steps[0].Started
	r.Signals = []diagnosis.Signal{{Name: "memory.available", Unit: "bytes", Available: 3, Capacity: 4, Threshold: 1, Soft: true, Headroom: 2, Next: "shop/web"}}
	got, err := execute(t, one(r), false, "why", "web", "-o", "json")
	want := `{"kind":"Pod","namespace":"shop","name":"web","node":"n1","status":"Pending",
"problem":{"step":"volume data","summary":"it cannot mount its volumes","cause":"no driver","remedy":"start it","retryAt":"2026-01-02T03:04:05Z","log":["one","two"]},
"steps":[{"name":"admission","state":"done","started":"2026-01-02T03:04:05Z","seconds":0.002}],
"signals":[{"name":"memory.available","unit":"bytes","available":3,"capacity":4,"threshold":1,"soft":true,"headroom":2,"next":"shop/web"}]}`
	squeeze := strings.NewReplacer(" ", "", "\n", "").Replace
	if err != nil || squeeze(got) != squeeze(want) {
		t.Errorf("got %v and %s", err, got)
	}
}

func TestNothingFromAPodControlsTheTerminal(t *testing.T) {
	const hostile = "a\x1b[2J\r\u009b\u202e\x7f\n\tz"
	r := stuck()
	r.Signals = []diagnosis.Signal{{}}
	r.MapText(func(string) string { return hostile })
	for _, args := range [][]string{{"why", "web"}, {"pods"}, {"why", "web", "-ojson"}} {
		got, err := execute(t, one(r), false, args...)
		if err != nil || strings.ContainsFunc(got, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) || strings.Contains(got, "\nz") {
			t.Errorf("%v gave %v and %q", args, err, got)
		}
	}
}

func TestANodeThatIsDownHidesNoOtherNodesPods(t *testing.T) {
	from := one(stuck())
	from.names = []string{"down", "n1"}
	if got, err := execute(t, from, false, "pods"); err == nil || !strings.Contains(got, "volume data") {
		t.Errorf("got %v and %q, want the pod and an error", err, got)
	}
}

func TestANodeThatHangsLeavesTheOthersTheirTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), requestTimeout)
		defer cancel()
		from := one(stuck())
		from.names = []string{"hung", "n1"}
		if reports, err := fetchReports(ctx, from, target{resource: "pods"}); err == nil || len(reports) != 1 {
			t.Errorf("got %v and %v, want the pod and an error", reports, err)
		}
	})
}

func TestThePluginCompletesNodesByName(t *testing.T) {
	c := newCommand(true)
	_ = c.flags.Parse([]string{"why"})
	if got := strings.Join(c.completions(t.Context(), one(stuck()), []string{"why"}, ""), " "); got != "node/n1 service/api web" {
		t.Errorf("the offers are %q", got)
	}
}

func TestTargets(t *testing.T) {
	for typed, want := range map[string]string{
		"why web": "/why/pods/shop/web", "why pod/node": "/why/pods/shop/node", "why svc api": "/why/services/shop/api",
		"why node": "/why/node", "why node/n1": "/why/node", "pods": "/why/pods",
		"why": "", "why shop/web": "", "why service/": "", "why pod/../../exec": "", "why a?b": "", "pods web": "",
	} {
		got, err := parseTarget(strings.Fields(typed), "", "shop")
		if (err != nil) != (want == "") || err == nil && got.path() != want {
			t.Errorf("%q gave %s and %v, want %q", typed, got.path(), err, want)
		}
	}
}

func TestCompletionOffersWhatTheNodeHas(t *testing.T) {
	for typed, want := range map[string]string{"why": "node service/api web", "why -n": "shop", "pods -o": "text json", "why web": ""} {
		c, words := newCommand(false), strings.Fields(typed)
		_ = c.flags.Parse(words)
		if got := strings.Join(c.completions(t.Context(), one(stuck()), words, ""), " "); got != want {
			t.Errorf("after %q the offers are %q, want %q", typed, got, want)
		}
	}
}
