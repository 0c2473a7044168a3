package main

import (
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keelson/test/bench/cpu"
)

func TestVerdictComparesMedians(t *testing.T) {
	for name, c := range map[string]struct {
		few, many  []float64
		row, fault string
	}{
		"at the budget": {[]float64{9, 2, 1}, []float64{2, 4}, "| 2.00 (1.00 to 9.00) | 3.00 (2.00 to 4.00) | 1.50 |", ""},
		"past it":       {[]float64{2}, []float64{3.2}, "| 1.60 |", "the ratio is 1.60"},
		"no cost":       {[]float64{-1}, []float64{3}, "| -3.00 |", "lost in the noise"},
	} {
		table, err := compare(samples{memory: c.few}, samples{memory: c.many})
		if !strings.Contains(table, c.row) || (err == nil) != (c.fault == "") || err != nil && !strings.Contains(err.Error(), c.fault) {
			t.Errorf("%s: got %v and\n%s", name, err, table)
		}
	}
}

func TestAProcessIsReadAsItReadsItself(t *testing.T) {
	own := func() time.Duration {
		var now unix.Timespec
		if err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now); err != nil {
			t.Fatal(err)
		}
		return time.Duration(now.Nano())
	}
	self, before := process(os.Getpid()), own()
	if used, err := cpu.Time(os.Getpid()); err != nil || used < before || used > own() {
		t.Errorf("got %v and %v, want about %v", used, err, before)
	}
	if resident, err := self.resident(); err != nil || resident < 1<<20 {
		t.Errorf("got %d bytes and %v", resident, err)
	}
}
