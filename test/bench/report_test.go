package main

import (
	"bytes"
	"encoding/xml"
	"math"
	"strings"
	"testing"
	"time"

	"keelson/test/harness/lab"
)

func measured(of figure, samples map[string][]float64) results {
	all := results{}
	for name, values := range samples {
		all[name] = &figures{}
		all[name].samples[of] = values
	}
	return all
}

func TestQuantilesInterpolate(t *testing.T) {
	for q, want := range map[float64]float64{0: 1, 0.5: 2.5, 1: 10} {
		if got := quantile([]float64{10, 2, 1, 3}, q); got != want {
			t.Errorf("quantile %v is %v, want %v", q, got, want)
		}
	}
}

func TestKeelsonIsJudgedAgainstTheBetterStock(t *testing.T) {
	all := measured(deletion, map[string][]float64{keelson: {0.2, 0.3, 0.4}, oldStock: {2}, newStock: {1}})
	if err := missedTargets(all); err == nil || err.Error() != "Pod deletion: 0.3× stock, where the target is 0.25×" {
		t.Errorf("got %v", err)
	}
	var table bytes.Buffer
	const want = "| Pod deletion (s) | 3 | 0.30 [0.20 to 0.40] |  | 2.0 | 1.0 | 0.30× stock (0.25) **missed** |"
	if err := printFigures(&table, all); err != nil || !strings.Contains(table.String(), want) {
		t.Errorf("error %v, and the table is\n%s", err, &table)
	}
	delete(all, newStock)
	if err := missedTargets(all); err != nil {
		t.Errorf("against the slower release alone: %v", err)
	}
}

func TestAFigureThatItsNoiseExceedsIsNotGiven(t *testing.T) {
	var table bytes.Buffer
	all := measured(addedCPU, map[string][]float64{keelson: {-25, -11, 22}, oldStock: {50}})
	if err := printFigures(&table, all); err != nil || !strings.Contains(table.String(), "| 3 | within noise |  | 50 |  | within noise (0.25) |") {
		t.Errorf("error %v, and the table is\n%s", err, &table)
	}
}

func TestNoiseMeetsNoTarget(t *testing.T) {
	if missedTargets(measured(addedCPU, map[string][]float64{keelson: {-3}, oldStock: {-1}})) == nil {
		t.Error("Keelson was found cheaper than a cost that could not be measured")
	}
}

func TestAFleetRenewsItsTokens(t *testing.T) {
	all := measured(idleRequests, map[string][]float64{keelson: {6}})
	all[keelson].add(watches, 8)
	all[keelson].add(podRequests, 10)
	all[keelson].add(podWrites, 9)
	var table bytes.Buffer
	if err := printClusterLoad(&table, all, 100); err != nil || !strings.Contains(table.String(), "| Keelson | 40000 | 690 | 1690 | 900 |") {
		t.Errorf("error %v, and the table is\n%s", err, &table)
	}
}

func TestBarsAreInProportion(t *testing.T) {
	var svg struct {
		Bars []struct {
			Width string `xml:"width,attr"`
		} `xml:"rect"`
	}
	if err := xml.Unmarshal(chart(measured(addedCPU, map[string][]float64{keelson: {-1}, oldStock: {30}, newStock: {10}})), &svg); err != nil {
		t.Fatal(err)
	}
	var widths []string
	for _, bar := range svg.Bars[1:] {
		widths = append(widths, bar.Width)
	}
	if got := strings.Join(widths, " "); got != "1 165 55" {
		t.Errorf("the bars have the widths %s", got)
	}
}

func TestRequestsAreCountedByPodAndByPeriod(t *testing.T) {
	at := func(seconds int64) time.Time { return time.Unix(seconds, 0) }
	requests := []lab.Request{
		{Verb: "watch", URI: "/pods?timeoutSeconds=300", Began: at(0)},
		{Verb: "watch", URI: "/ended?timeoutSeconds=1", Began: at(1), Ended: at(2)},
		{Verb: "patch", Began: at(11)}, {Verb: "get", Began: at(12)}, {Verb: "update", Resource: "leases", Began: at(13)},
		{Verb: "update", Resource: "leases", Began: at(101)}, {Verb: "get", Began: at(105)}, {Verb: "update", Resource: "leases", Began: at(111)},
		{Verb: "watch", URI: "/later?timeoutSeconds=1", Began: at(190)},
		{Verb: "delete", Began: at(201)},
	}
	var got figures
	if err := countRequests(requests, &got, 2, span{at(100), at(130)}, span{at(10), at(20)}, span{at(200), at(210)}); err != nil {
		t.Fatal(err)
	}
	for figure, want := range map[figure]float64{podRequests: 1.5, podWrites: 1, watches: 1, idleRequests: 6 + 2 + 0.2} {
		if math.Abs(got.samples[figure][0]-want) > 1e-9 {
			t.Errorf("figure %d is %v, want %v", figure, got.samples[figure], want)
		}
	}
}
