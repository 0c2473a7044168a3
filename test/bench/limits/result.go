package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	// budget is the most that memory and descriptors may be, as a multiple of their resting level.
	budget = 2
	// Other pods are on time if their median start is at most lateBy longer than at rest, and none
	// takes longer than slowest, which is Kubernetes' objective for the 99th percentile.
	lateBy, slowest = time.Second, 5 * time.Second
)

// A level is what all of an agent's processes hold.
type level struct{ mebibytes, descriptors float64 }

// A result is what one load did to one agent.
type result struct {
	rest, peak level
	// atRest and underLoad are how long other pods took to start.
	atRest, underLoad []time.Duration
	took              time.Duration
	// unfinished is set if the agent did not do what the load asked of it.
	unfinished error
}

func median(times []time.Duration) time.Duration {
	sorted := slices.Sorted(slices.Values(times))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// faults lists the promises that a result breaks.
func (r result) faults() (all []string) {
	for _, check := range []struct {
		broken bool
		fault  string
	}{
		{r.peak.mebibytes > budget*r.rest.mebibytes, "memory more than doubled"},
		{r.peak.descriptors > budget*r.rest.descriptors, "descriptors more than doubled"},
		{median(r.underLoad) > median(r.atRest)+lateBy, fmt.Sprintf("other pods started over %s later than at rest", lateBy)},
		{slices.Max(r.underLoad) > slowest, fmt.Sprintf("another pod took over %s to start", slowest)},
		{r.unfinished != nil, fmt.Sprint(r.unfinished)},
	} {
		if check.broken {
			all = append(all, check.fault)
		}
	}
	return all
}

const header = `| Case | Agent | Memory, MiB | Descriptors | Another pod's start, s: at rest, median, slowest | Took, s |
|---|---|---|---|---|---|
`

func (r result) row(load, agent string) string {
	growth := func(rest, peak float64) string { return fmt.Sprintf("%.0f to %.0f, %.2f×", rest, peak, peak/rest) }
	took := fmt.Sprintf("%.0f", r.took.Seconds())
	if r.unfinished != nil {
		took += ", unfinished: " + strings.ReplaceAll(r.unfinished.Error(), "\n", "; ")
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %.2f, %.2f, %.2f (of %d) | %s |", load, agent,
		growth(r.rest.mebibytes, r.peak.mebibytes), growth(r.rest.descriptors, r.peak.descriptors),
		median(r.atRest).Seconds(), median(r.underLoad).Seconds(), slices.Max(r.underLoad).Seconds(), len(r.underLoad), took)
}
