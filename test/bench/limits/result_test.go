package main

import (
	"errors"
	"strings"
	"testing"
	"time"
)

func TestEachBrokenPromiseIsAFault(t *testing.T) {
	const s = time.Second
	for want, spoil := range map[string]func(*result){
		"":            func(*result) {},
		"memory":      func(r *result) { r.peak.mebibytes++ },
		"descriptors": func(r *result) { r.peak.descriptors++ },
		"other":       func(r *result) { r.underLoad[1]++ },
		"another":     func(r *result) { r.underLoad[2]++ },
		"stuck":       func(r *result) { r.unfinished = errors.New("stuck") },
	} {
		r := result{rest: level{40, 30}, peak: level{80, 60}, atRest: []time.Duration{s}, underLoad: []time.Duration{s, 2 * s, 5 * s}}
		spoil(&r)
		faults := r.faults()
		if got, _, _ := strings.Cut(strings.Join(faults, ""), " "); got != want || len(faults) > 1 {
			t.Errorf("got %q, want one fault that begins with %q", faults, want)
		}
	}
}
