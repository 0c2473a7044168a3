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
	v1 "k8s.io/api/core/v1"

	"keelson/internal/wake"
)

// psiTrigger fires on 50 ms of memory stalls within 2 s, the shortest window that needs no capability.
const psiTrigger = "some 50000 2000000\x00"

// memoryNotifiers wake the memory monitor on kernel notifications.
//
// On cgroup v1 an eventfd fires when usage passes the capacity minus a threshold. Below that level the
// threshold cannot be met, so nothing needs polling. Above it, usage stays at the limit while page cache turns
// into anonymous memory, so the monitor polls. On v2 it always polls, and a PSI trigger wakes it early.
type memoryNotifiers struct {
	cgroupDirs func(context.Context) (node, pods string, err error)
	notify     wake.Signal
	bySignal   map[Signal]*memoryNotifier
}

type memoryNotifier struct {
	levels []int64
	// watchesUsage is set if the levels are registered as cgroup v1 usage thresholds.
	watchesUsage bool
	stop         context.CancelFunc
}

// usageThreshold is the usage below which a memory threshold cannot be met.
func usageThreshold(t threshold, obs observation) int64 {
	return max(0, obs.capacity-t.level.of(obs.capacity))
}

// arm registers a notifier for each memory signal, again if a capacity has changed. It returns a test for
// whether a threshold needs no polling.
func (n *memoryNotifiers) arm(ctx context.Context, current snapshot) func(threshold) bool {
	levels := map[Signal][]int64{}
	for _, t := range current.thresholds {
		if t.signal.resource() == v1.ResourceMemory {
			levels[t.signal] = append(levels[t.signal], usageThreshold(t, current.observations[t.signal]))
		}
	}
	for signal, wanted := range levels {
		if old := n.bySignal[signal]; old == nil || !slices.Equal(old.levels, wanted) {
			n.replace(ctx, signal, wanted)
		}
	}
	return func(t threshold) bool {
		notifier, obs := n.bySignal[t.signal], current.observations[t.signal]
		return notifier != nil && notifier.watchesUsage && obs.usage < usageThreshold(t, obs)
	}
}

func (n *memoryNotifiers) replace(ctx context.Context, signal Signal, levels []int64) {
	old := n.bySignal[signal]
	if old != nil {
		old.stop()
	}
	ctx, stop := context.WithCancel(ctx)
	fresh := &memoryNotifier{levels: levels, stop: stop}
	n.bySignal[signal] = fresh
	dir, podsDir, err := n.cgroupDirs(ctx)
	if signal == AllocatableMemory {
		dir = podsDir
	}
	if err == nil {
		err = fresh.start(ctx, dir, n.notify)
	}
	if err == nil {
		n.notify.Send() // The kernel does not report a level that was passed before it was registered.
	} else if old == nil {
		slog.Info("The kernel gives no notice of memory pressure, so it is polled", "signal", signal, "cause", err)
	}
}

func (n *memoryNotifier) start(ctx context.Context, dir string, notify wake.Signal) error {
	usage, err := os.Open(filepath.Join(dir, "memory.usage_in_bytes"))
	if errors.Is(err, fs.ErrNotExist) {
		return startPSI(ctx, dir, notify)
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
	for _, level := range n.levels {
		if err := os.WriteFile(filepath.Join(dir, "cgroup.event_control"), fmt.Appendf(nil, "%d %d %d", fd, usage.Fd(), level), 0); err != nil {
			return errors.Join(err, event.Close())
		}
	}
	n.watchesUsage = true
	context.AfterFunc(ctx, func() { _ = event.Close() })
	go func() {
		for count := make([]byte, 8); ; notify.Send() {
			if _, err := event.Read(count); err != nil {
				return
			}
		}
	}()
	return nil
}

// startPSI uses poll itself, because Go's poller does not wait for POLLPRI.
func startPSI(ctx context.Context, dir string, notify wake.Signal) error {
	path := filepath.Join(dir, "memory.pressure")
	trigger, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	var pipe [2]int
	if _, err = unix.Write(trigger, []byte(psiTrigger)); err == nil {
		err = unix.Pipe2(pipe[:], unix.O_CLOEXEC)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("set a trigger on %s: %w", path, err), unix.Close(trigger))
	}
	context.AfterFunc(ctx, func() { _ = unix.Close(pipe[1]) })
	go func() {
		defer func() { _, _ = unix.Close(trigger), unix.Close(pipe[0]) }()
		for {
			fds := []unix.PollFd{{Fd: int32(trigger), Events: unix.POLLPRI}, {Fd: int32(pipe[0]), Events: unix.POLLIN}}
			if _, err := unix.Poll(fds, -1); errors.Is(err, unix.EINTR) {
				continue
			} else if err != nil || fds[0].Revents&unix.POLLERR != 0 || fds[1].Revents != 0 {
				return
			}
			notify.Send()
		}
	}()
	return nil
}
