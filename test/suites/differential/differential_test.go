package differential

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/labtest"
)

const (
	// window is how many pods start at a time on each node. One that has not settled after
	// slotTimeout is taken to be waiting for a timer, and lets another start.
	window      = 6
	slotTimeout = 8 * time.Second
	// waitTimeout covers stock's first three back-offs.
	waitTimeout = 90 * time.Second
	// finalWait lets the last events and conditions of settled pods arrive.
	finalWait = 5 * time.Second
	// widespread is the number of pods from which a difference is printed once for all.
	widespread = 4
)

var only = flag.String("pods", "", "send only the pods whose names match this regular expression")

func TestKeelsonTreatsPodsAsStockDoes(t *testing.T) {
	if testing.Short() {
		t.Skip("starts a lab")
	}
	wanted, err := regexp.Compile(*only)
	must(t, err)
	stock, keelson := startLab(t)
	minor := labtest.Minor(t, stock.cluster)

	run := func(i int) {
		ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
		defer cancel()
		var both sync.WaitGroup
		for _, s := range []*side{stock, keelson} {
			both.Go(func() {
				if err := s.run(ctx, s.cases[i]); err != nil {
					t.Errorf("send %s to %s: %v", s.cases[i].Name, s.kind, err)
				}
			})
		}
		both.Wait()
	}

	// The first pod goes alone, so that it is the one to pull busybox on both nodes.
	run(0)
	sent := []int{0}
	_, _, stockWorks := stock.final(stock.cases[0])
	_, _, keelsonWorks := keelson.final(keelson.cases[0])
	var all sync.WaitGroup
	slots := make(chan struct{}, window)
	for i := 1; i < len(stock.cases) && stockWorks && keelsonWorks; i++ {
		if !wanted.MatchString(stock.cases[i].Name) || minor < stock.cases[i].Since {
			continue
		}
		sent = append(sent, i)
		slots <- struct{}{}
		all.Go(func() {
			leave := sync.OnceFunc(func() { <-slots })
			defer leave()
			defer time.AfterFunc(slotTimeout, leave).Stop()
			run(i)
		})
	}
	all.Wait()
	time.Sleep(finalWait)

	faults, excused := map[string][]string{}, map[string]int{}
	for _, i := range sent {
		name := stock.cases[i].Name
		want, stockTrouble := stock.outcome(t, i)
		got, keelsonTrouble := keelson.outcome(t, i)
		faults[name] = slices.Concat(stockTrouble, keelsonTrouble)
		for _, d := range compare(want, got) {
			if phrase, found := excuse(d, want, minor); found {
				excused[phrase]++
			} else {
				faults[name] = append(faults[name], d.String())
			}
		}
	}
	t.Logf("compared %d pods; deliberate differences: %v", len(sent), excused)
	if text := report(faults); text != "" {
		t.Errorf("Keelson differs from stock (stock => Keelson):\n%s", text)
	}
}

// outcome returns the facts of one case, and a complaint if its pod is not where the case expects it.
func (s *side) outcome(t *testing.T, i int) (facts, []string) {
	c := s.cases[i]
	pod, events, settled := s.final(c)
	if pod == nil {
		return facts{}, []string{fmt.Sprintf("no pod on %s", s.kind)}
	}
	found, err := gather(observed{
		pod: pod, events: events, loops: c.Loops,
		sandboxes:  criproxy.Requests[*rt.RunPodSandboxRequest](s.proxy),
		containers: criproxy.Requests[*rt.CreateContainerRequest](s.proxy),
	}, s.names)
	must(t, err)
	if settled {
		return found, nil
	}
	return found, []string{fmt.Sprintf("NOT SETTLED on %s: it is %q with events %q; the case wants %q with %q",
		s.kind, summary(pod, true), sets.List(events), c.Want, c.Events)}
}

// report lists the faults of each pod, after those that many pods share.
func report(faults map[string][]string) string {
	const linesPerPod = 15
	pods, having := slices.Sorted(maps.Keys(faults)), map[string][]string{}
	for _, pod := range pods {
		for _, fault := range faults[pod] {
			having[fault] = append(having[fault], pod)
		}
	}
	var text strings.Builder
	for _, fault := range slices.Sorted(maps.Keys(having)) {
		if pods := having[fault]; len(pods) >= widespread {
			fmt.Fprintf(&text, "%d pods (%s, ...): %s\n", len(pods), strings.Join(pods[:2], ", "), fault)
		}
	}
	for _, pod := range pods {
		own := slices.DeleteFunc(slices.Clone(faults[pod]), func(fault string) bool { return len(having[fault]) >= widespread })
		if len(own) > linesPerPod {
			own = append(own[:linesPerPod], fmt.Sprintf("and %d more", len(own)-linesPerPod))
		}
		if len(own) > 0 {
			fmt.Fprintf(&text, "%s:\n  %s\n", pod, strings.Join(own, "\n  "))
		}
	}
	return text.String()
}
