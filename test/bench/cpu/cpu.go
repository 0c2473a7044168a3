// Package cpu reads the CPU time of other processes.
package cpu

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Time returns that of all the processes' threads, to the nanosecond, and of their ended children, to the tick.
func Time(pids ...int) (total time.Duration, _ error) {
	const scheduled, tick = 2, 10 * time.Millisecond
	for _, pid := range pids {
		var own unix.Timespec
		// This is the clock that clock_getcpuclockid(3) names.
		if err := unix.ClockGettime(int32(^pid<<3|scheduled), &own); err != nil {
			return 0, fmt.Errorf("read the CPU clock of process %d: %w", pid, err)
		}
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if err != nil {
			return 0, err
		}
		// cutime and cstime are the 16th and 17th fields, and the name in brackets is the 2nd.
		fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
		var user, system time.Duration
		if _, err := fmt.Sscan(strings.Join(fields[13:15], " "), &user, &system); err != nil {
			return 0, err
		}
		total += time.Duration(own.Nano()) + (user+system)*tick
	}
	return total, nil
}
