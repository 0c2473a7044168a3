package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// budget is the most that a pod may cost among many, as a multiple of its cost among few.
const budget = 1.5

// A figure is one of a pod's costs, with its unit.
type figure string

const (
	startCPU  figure = "CPU to start (ms)"
	deleteCPU figure = "CPU to delete (ms)"
	idleCPU   figure = "CPU at rest (µs a second)"
	memory    figure = "Resident memory (KiB)"
	calls     figure = "CRI calls, start and deletion"
)

// samples hold one value of a figure for each round that measured it.
type samples map[figure][]float64

// compare returns a table of medians and ranges, and an error for each figure that is past the budget.
func compare(amongFew, amongMany samples) (table string, overBudget error) {
	var out strings.Builder
	fmt.Fprintf(&out, "| For each pod | At %d pods | At %d pods | Ratio |\n|---|---|---|---|\n", few, many)
	for _, f := range []figure{startCPU, deleteCPU, idleCPU, memory, calls} {
		if len(amongFew[f]) == 0 {
			continue
		}
		small, smallText := summarize(amongFew[f])
		large, largeText := summarize(amongMany[f])
		fmt.Fprintf(&out, "| %s | %s | %s | %.2f |\n", f, smallText, largeText, large/small)
		if small <= 0 || large <= 0 {
			overBudget = errors.Join(overBudget, fmt.Errorf("%s: the cost is lost in the noise, so there is no ratio", f))
		} else if large/small > budget {
			overBudget = errors.Join(overBudget, fmt.Errorf("%s: the ratio is %.2f, and may be at most %g", f, large/small, budget))
		}
	}
	return out.String(), overBudget
}

func summarize(values []float64) (median float64, text string) {
	sorted, n := slices.Sorted(slices.Values(values)), len(values)
	median = (sorted[(n-1)/2] + sorted[n/2]) / 2
	return median, fmt.Sprintf("%.2f (%.2f to %.2f)", median, sorted[0], sorted[n-1])
}
