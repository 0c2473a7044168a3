package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

// The files in testdata are excerpts of containerd's logs from chaos runs, with shortened IDs.
func excerpt(t *testing.T, name string) string {
	t.Helper()
	log, err := os.ReadFile("testdata/" + name + ".txt")
	if err != nil {
		t.Fatal(err)
	}
	return string(log)
}

// secondAt returns a fault that lasts a second, on the day of the excerpts.
func secondAt(clock string) []span {
	from, _ := time.Parse(time.DateTime, "2026-12-25 "+clock)
	return []span{{from, from.Add(time.Second)}}
}

func TestOnlyRunsThatContainerdSpoiledAreExcused(t *testing.T) {
	for _, c := range []struct {
		name, file, container string
		edit                  []string
		faults                *faultLog
		sound                 int
		spoiled               []string
	}{
		{"the caller was killed", "cut-off", "churn-node2-51 init", nil, &faultLog{kills: secondAt("20:18:31")}, 1, []string{cutOff}},
		{"a living agent cancelled its call", "cut-off", "churn-node2-51 init", nil, &faultLog{kills: secondAt("20:18:40")}, 1, nil},
		{"the disk was full", "unsaved", "churn-node2-148 app", nil, &faultLog{fullDisks: secondAt("21:12:16")}, 1, []string{unsaved}},
		{"the disk had room", "unsaved", "churn-node2-148 app", nil, &faultLog{}, 1, nil},
		{"the exit code was lost", "lost-exit", "churn-node1-65 init", nil, &faultLog{}, 1, []string{lostExit}},
		{"the exit code was kept", "lost-exit", "churn-node1-65 init", []string{"cleaning leaked", "other"}, &faultLog{}, 2, nil},
		{"only the status shows the loss", "lost-exit", "churn-node1-65 init", []string{"cleaning leaked", "other"}, &faultLog{givenUp: []string{"04e27c"}}, 1, []string{lostExit}},
		{"the agent broke what containerd loads", "lost-exit", "churn-node1-65 init",
			[]string{`cleaning leaked shim process" id=04e27c`, `Failed to load container status for \"04e27c\"" error="failed to create and open log file"`}, &faultLog{}, 2, nil},
		{"the start was lost", "lost-start", "churn-node2-109 app", nil, &faultLog{}, 1, []string{lostStart}},
		{"it was shown as never started", "started-again", "churn-node2-115 init", nil, &faultLog{}, 1, []string{lostStart}},
		{"the agent gave up a start that had no answer", "job", "churn-node2-50-t8wjz work",
			[]string{" returns successfully", "", "cleaning leaked", "other"}, &faultLog{inDoubt: []string{"07d68d"}}, 0, []string{lostStart}},
		{"the agent gave up a sound start", "job", "churn-node2-50-t8wjz work", []string{"cleaning leaked", "other"}, &faultLog{inDoubt: []string{"07d68d"}}, 1, nil},
		{"the agent had stopped it", "stopped", "churn-node2-29 crasher", nil, &faultLog{}, 2, nil},
	} {
		got := c.faults.histories(strings.NewReplacer(c.edit...).Replace(excerpt(t, c.file)))[c.container]
		if got == nil || got.sound != c.sound || !slices.Equal(got.spoiled, c.spoiled) {
			t.Errorf("%s: got %+v, want %d sound runs and %q", c.name, got, c.sound, c.spoiled)
		}
	}
}

func TestEachRepeatRestartAndFailureNeedsACauseOfItsOwn(t *testing.T) {
	const lost, other = "churn-node1-65 init", "churn-node2-51 init"
	histories := new(faultLog).histories(excerpt(t, "lost-exit") + excerpt(t, "cut-off") + excerpt(t, "job"))
	for _, c := range []struct {
		tally    tally
		kind     string
		problems int
	}{
		{tally{runs: map[string]int{lost: 2, other: 1}}, repeats, 0},
		{tally{runs: map[string]int{lost: 3}}, repeats, 1},
		{tally{runs: map[string]int{other: 2}}, repeats, 1},
		{tally{runs: map[string]int{"unheard of": 2}}, repeats, 1},
		{tally{runs: map[string]int{"churn-node2-50-t8wjz " + once: 2}}, repeats, 1},
		{tally{restarts: map[string]int{lost: 1}}, shownRestarts, 0},
		{tally{restarts: map[string]int{other: 1}}, shownRestarts, 1},
		{tally{failedPods: map[string]int{"churn-node2-50": 1}}, failedJobPods, 0},
		{tally{failedPods: map[string]int{"churn-node2-5": 1}}, failedJobPods, 1},
	} {
		var b results
		c.tally.checkRepeats(&b, histories)
		if b.total(problems) != c.problems || b.total(c.kind+excusedByLog) != 1-c.problems {
			t.Errorf("%+v: got %v", c.tally, b.counts)
		}
	}

	var b results
	tally{}.checkRepeats(&b, map[string]*history{"web app": {sound: 2, spoiled: []string{cutOff}}})
	if b.failure() == nil {
		t.Error("a spoiled run covers for a second sound one")
	}
}
