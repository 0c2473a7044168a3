package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
)

// A figure is something that is sampled.
type figure int

const (
	none figure = iota
	start
	slowStart
	volumeStart
	deletion
	exit
	edit
	burst
	burstCPU
	burstDeletion
	emptyMemory
	fullMemory
	idleCPU
	runtimeCPU
	addedCPU
	restart
	podRequests
	podWrites
	idleRequests
	watches
	figureCount
)

// figures are one candidate's samples.
type figures struct {
	mu      sync.Mutex
	samples [figureCount][]float64
}

func (f *figures) add(to figure, sample float64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.samples[to] = append(f.samples[to], sample)
}

// results hold each candidate's figures, by its name.
type results map[string]*figures

// bestStock stands for whichever release of stock does better on a figure.
const bestStock = "stock"

func (r results) samples(name string, of figure) []float64 {
	if r[name] == nil {
		return nil
	}
	r[name].mu.Lock()
	defer r[name].mu.Unlock()
	return slices.Clone(r[name].samples[of])
}

// value returns a quantile of a candidate's samples, if it has any.
func (r results) value(name string, of figure, q float64) (value float64, measured bool) {
	if name == bestStock {
		value = math.Inf(1)
		for _, release := range []string{oldStock, newStock} {
			if own, has := r.value(release, of, q); has {
				value, measured = min(value, own), true
			}
		}
		return value, measured
	}
	samples := r.samples(name, of)
	if len(samples) == 0 {
		return 0, false
	}
	return quantile(samples, q), true
}

const median, p99 = 0.5, 0.99

// quantile interpolates between the two nearest samples, of which there is at least one.
func quantile(samples []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	position := q * float64(len(sorted)-1)
	below := int(position)
	above := min(below+1, len(sorted)-1)
	return sorted[below] + (sorted[above]-sorted[below])*(position-float64(below))
}

// A target is the most that Keelson's figure may be, as a multiple of another candidate's.
type target struct {
	against string
	limit   float64
}

// A row is a line of the report.
type row struct {
	name, unit string
	figure     figure
	q          float64
	targets    []target
}

func rows() []row {
	starts := []target{{theFloor, 1.25}, {oldStock, 0.33}}
	stock := func(limit float64) []target { return []target{{bestStock, limit}} }
	return []row{
		{"Pod start", "s", start, median, starts},
		{"Pod start, p99", "s", start, p99, starts},
		{"Start with three init containers and a probe", "s", slowStart, median, stock(0.25)},
		{"Start with those, p99", "s", slowStart, p99, stock(0.25)},
		{"Start with a CSI volume", "s", volumeStart, median, stock(0.5)},
		{"Pod deletion", "s", deletion, median, stock(0.25)},
		{"Container exit, to its status", "s", exit, median, stock(0.2)},
		{"ConfigMap edit, to the file", "s", edit, median, stock(0.01)},
		{"Filling the node at once", "s", burst, median, []target{{theFloor, 1.25}}},
		{"Agent CPU to fill it", "s", burstCPU, median, stock(0.25)},
		{"Emptying it at once", "s", burstDeletion, median, nil},
		{"Resident memory, no pods", "MiB", emptyMemory, median, nil},
		{"Resident memory, full", "MiB", fullMemory, median, stock(0.33)},
		{"Idle CPU, full and scraped", "millicores", idleCPU, median, stock(0.1)},
		{"Idle CPU of the runtime alone", "millicores", runtimeCPU, median, nil},
		{"Idle CPU added to the runtime's", "millicores", addedCPU, median, stock(0.25)},
		{"Agent restart, to a new pod Ready", "s", restart, median, stock(0.25)},
		{"API requests in a pod's life", "", podRequests, median, stock(1)},
		{"API requests a minute, idle", "", idleRequests, median, stock(1)},
		{"Open watches, full", "", watches, median, nil},
	}
}

// compare returns the ratio of Keelson to a target. It cannot if either was not measured, and a target that is lost in the noise is not met.
func (r results) compare(line row, t target) (ratio float64, met, compared bool) {
	ours, weRan := r.value(keelson, line.figure, line.q)
	theirs, theyRan := r.value(t.against, line.figure, line.q)
	return ours / theirs, theirs > 0 && ours <= t.limit*theirs, weRan && theyRan
}

// missedTargets fails a run in which Keelson misses a target.
func missedTargets(all results) (err error) {
	for _, line := range rows() {
		for _, t := range line.targets {
			if ratio, met, compared := all.compare(line, t); compared && !met {
				err = errors.Join(err, fmt.Errorf("%s: %.3g× %s, where the target is %g×", line.name, ratio, t.against, t.limit))
			}
		}
	}
	return err
}
