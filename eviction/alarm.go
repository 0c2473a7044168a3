package eviction

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"keelson/internal/wake"
)

// stallTrigger asks for news of 50 ms of waiting for memory within 2 s, the shortest window that needs no capability.
const stallTrigger = "some 50000 2000000\x00"

// alarms have the kernel wake the memory loop.
//
// On cgroup v1 they ring when usage passes capacity less a threshold. Below that line the threshold
// cannot be met, so nothing needs polling. Above it, usage says nothing: it stays at the limit while
// cache turns into anonymous memory. There the loop polls, as it always does on v2, whose alarm rings on stalls.
type alarms struct {
	folders func(context.Context) (node, pods string, err error)
	ring    wake.Signal
	set     map[Signal]*alarm
}

type alarm struct {
	lines []int64
	// onUsage is set if the kernel watches the lines.
	onUsage bool
	stop    func()
}

// line is the usage below which a memory threshold cannot be met.
func line(t threshold, r reading) int64 { return max(0, r.capacity-t.level.of(r.capacity)) }

// arm sets the alarms, again if a capacity has changed. It returns a test for whether a threshold needs no polling.
func (a *alarms) arm(ctx context.Context, now look) func(threshold) bool {
	if a == nil {
		return func(threshold) bool { return false }
	}
	lines := map[Signal][]int64{}
	for _, t := range now.thresholds {
		lines[t.signal] = append(lines[t.signal], line(t, now.readings[t.signal]))
	}
	for signal, wanted := range lines {
		if old := a.set[signal]; old == nil || !slices.Equal(old.lines, wanted) {
			a.replace(ctx, signal, wanted)
		}
	}
	return func(t threshold) bool {
		r := now.readings[t.signal]
		return a.set[t.signal].onUsage && r.charged < line(t, r)
	}
}

func (a *alarms) replace(ctx context.Context, signal Signal, lines []int64) {
	if a.set == nil {
		a.set = map[Signal]*alarm{}
	}
	old := a.set[signal]
	if old != nil {
		old.stop()
	}
	fresh := &alarm{lines: lines, stop: func() {}}
	a.set[signal] = fresh
	dir, podsDir, err := a.folders(ctx)
	if signal == AllocatableMemory {
		dir = podsDir
	}
	if err == nil {
		err = fresh.start(dir, a.ring)
	}
	if err == nil {
		a.ring.Send() // A line that was passed just now rings no alarm.
	} else if old == nil {
		slog.Info("The kernel gives no notice of memory pressure, so it is polled", "signal", signal, "cause", err)
	}
}

func (a *alarms) close() {
	if a != nil {
		for _, alarm := range a.set {
			alarm.stop()
		}
	}
}

func (a *alarm) start(dir string, ring wake.Signal) error {
	usage, err := os.Open(filepath.Join(dir, "memory.usage_in_bytes"))
	if errors.Is(err, fs.ErrNotExist) {
		return a.startOnStalls(dir, ring)
	}
	if err != nil {
		return err
	}
	defer func() { _ = usage.Close() }()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return fmt.Errorf("make an eventfd: %w", err)
	}
	// Closing it withdraws its thresholds.
	event := os.NewFile(uintptr(fd), "eventfd")
	for _, line := range a.lines {
		if err := os.WriteFile(filepath.Join(dir, "cgroup.event_control"), fmt.Appendf(nil, "%d %d %d", fd, usage.Fd(), line), 0); err != nil {
			return errors.Join(err, event.Close())
		}
	}
	a.onUsage, a.stop = true, func() { _ = event.Close() }
	go func() {
		for count := make([]byte, 8); ; ring.Send() {
			if _, err := event.Read(count); err != nil {
				return
			}
		}
	}()
	return nil
}

// startOnStalls uses poll itself, because Go's poller does not wait for POLLPRI.
func (a *alarm) startOnStalls(dir string, ring wake.Signal) error {
	path := filepath.Join(dir, "memory.pressure")
	trigger, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	var pipe [2]int
	if _, err = unix.Write(trigger, []byte(stallTrigger)); err == nil {
		err = unix.Pipe2(pipe[:], unix.O_CLOEXEC)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("set a trigger on %s: %w", path, err), unix.Close(trigger))
	}
	a.stop = func() { _ = unix.Close(pipe[1]) }
	go func() {
		defer func() { _, _ = unix.Close(trigger), unix.Close(pipe[0]) }()
		for {
			fds := []unix.PollFd{{Fd: int32(trigger), Events: unix.POLLPRI}, {Fd: int32(pipe[0]), Events: unix.POLLIN}}
			if _, err := unix.Poll(fds, -1); errors.Is(err, unix.EINTR) {
				continue
			} else if err != nil || fds[0].Revents&unix.POLLERR != 0 || fds[1].Revents != 0 {
				return
			}
			ring.Send()
		}
	}()
	return nil
}
