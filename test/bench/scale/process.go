package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A process is read from outside, by its ID.
type process int

// cpu returns the time of all its threads, to the nanosecond, and that of its ended children, to the tick.
func (p process) cpu() (time.Duration, error) {
	const scheduled, tick = 2, 10 * time.Millisecond
	var own unix.Timespec
	// This is the clock that clock_getcpuclockid names.
	if err := unix.ClockGettime(int32(^p<<3|scheduled), &own); err != nil {
		return 0, fmt.Errorf("read the CPU clock of process %d: %w", p, err)
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p))
	if err != nil {
		return 0, err
	}
	// cutime and cstime are the 16th and 17th fields, and the name in brackets is the 2nd.
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	var user, system time.Duration
	_, err = fmt.Sscan(strings.Join(fields[13:15], " "), &user, &system)
	return time.Duration(own.Nano()) + (user+system)*tick, err
}

// resident returns its memory in bytes.
func (p process) resident() (int64, error) {
	statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p))
	if err != nil {
		return 0, err
	}
	var size, pages int64
	_, err = fmt.Sscan(string(statm), &size, &pages)
	return pages * int64(os.Getpagesize()), err
}

// settle waits until it uses less than a hundredth of a core. One that never does is charged for five seconds.
func (p process) settle(ctx context.Context) error {
	const window, limit = 200 * time.Millisecond, 5 * time.Second
	var last time.Duration
	for range limit / window {
		used, err := p.cpu()
		if err != nil || used-last < window/100 {
			return err
		}
		last = used
		if err := sleep(ctx, window); err != nil {
			return err
		}
	}
	return nil
}
