package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"keelson/test/bench/cpu"
	"keelson/test/harness/labtest"
)

// A process is read from outside, by its ID.
type process int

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
		used, err := cpu.Time(int(p))
		if err != nil || used-last < window/100 {
			return err
		}
		last = used
		if err := labtest.Sleep(ctx, window); err != nil {
			return err
		}
	}
	return nil
}
