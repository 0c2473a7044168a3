package logs

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
)

const (
	// pollInterval is the longest time between two size checks of a growing log, and minInterval the shortest.
	pollInterval = 250 * time.Millisecond
	minInterval  = 10 * time.Millisecond
	// idleAfter is how long a log is polled after it last grew. For one that is written every second, polling is
	// far cheaper than an inotify event for each line.
	idleAfter = 2 * time.Second
	// resyncInterval is the time between size checks of a log that inotify watches.
	resyncInterval = time.Minute
	forever        = time.Duration(math.MaxInt64)
)

// A Rotator keeps the logs of running containers within their size.
//
// One timer serves all logs. A growing log is checked again before it can fill at its current rate, and an
// idle one is watched with inotify. A failed check is retried after interval, and a failed rotation with a
// back-off up to interval. A log that was removed is recreated.
type Rotator struct {
	runtime  Runtime
	maxSize  int64
	maxFiles int
	interval time.Duration

	changes       *notifier
	wake, rotated wake.Signal

	mu   sync.Mutex
	logs map[string]*trackedLog
	// wakesAt is what the timer is set for, or zero.
	wakesAt time.Time
}

type trackedLog struct {
	containerID, path string
	uncompressed      atomic.Bool

	// The goroutine that has set busy owns these. Otherwise Rotator.mu guards them.
	size int64
	// file is the file that was last seen at path, or nil after a rotation.
	file               fs.FileInfo
	retry              *wait.Backoff
	measuredAt, grewAt time.Time
	unwatch            func()

	// Rotator.mu guards these.
	due time.Time
	// busy is set while the log is measured or rotated. changed is set if inotify fired meanwhile.
	busy, changed bool
}

// NewRotator returns a rotator that keeps at most maxFiles files for each
// container, of about maxSize bytes each. A maxSize below one is no limit.
func NewRotator(runtime Runtime, maxSize int64, maxFiles int, interval time.Duration) *Rotator {
	if maxSize < 1 {
		maxSize = math.MaxInt64
	}
	return &Rotator{
		runtime: runtime, maxSize: maxSize, maxFiles: maxFiles, interval: max(interval, pollInterval),
		changes: &notifier{}, wake: wake.New(), rotated: wake.New(), logs: map[string]*trackedLog{},
	}
}

// Track begins to rotate a running container's log, unless it does already.
func (r *Rotator) Track(containerID, logPath string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.logs[containerID] != nil || logPath == "" {
		return
	}
	now := time.Now()
	r.logs[containerID] = &trackedLog{containerID: containerID, path: logPath, measuredAt: now, due: now.Add(minInterval), unwatch: func() {}}
	r.wake.Send()
}

// Forget stops rotating a container's log.
func (r *Rotator) Forget(containerID string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.logs, containerID)
}

func (r *Rotator) tracked() []*trackedLog {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.logs))
}

func (r *Rotator) isTracked(log *trackedLog) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.logs[log.containerID] == log
}

// Run rotates logs until ctx ends.
func (r *Rotator) Run(ctx context.Context) error {
	var work sync.WaitGroup
	defer work.Wait()
	work.Go(func() { r.changes.run(ctx) })
	work.Go(func() { r.compress(ctx) })
	for idle := time.Duration(0); wake.Sleep(ctx, idle, r.wake); {
		for _, log := range r.takeDue() {
			if delay, full := r.measure(log); full {
				// In a goroutine, so that a hung CRI call delays no other container's log.
				work.Go(func() { r.rotate(ctx, log, delay) })
			} else {
				r.release(log, delay)
			}
		}
		idle = forever
		if next, ok := r.nextDue(); ok {
			idle = time.Until(next)
		}
	}
	return nil
}

func (r *Rotator) takeDue() (due []*trackedLog) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for _, log := range r.logs {
		if !log.busy && !log.due.After(now) {
			log.busy, log.changed = true, false
			due = append(due, log)
		}
	}
	return due
}

func (r *Rotator) nextDue() (next time.Time, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, log := range r.logs {
		if !log.busy && (!ok || log.due.Before(next)) {
			next, ok = log.due, true
		}
	}
	r.wakesAt = next
	return next, ok
}

// measure checks a log's size. It returns the delay until the next check, and whether the log must be rotated
// or recreated first.
func (r *Rotator) measure(log *trackedLog) (delay time.Duration, full bool) {
	log.unwatch()
	info, err := os.Lstat(log.path)
	now := time.Now()
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist), err == nil && !info.Mode().IsRegular():
		return r.interval, false
	case err != nil, log.file != nil && !os.SameFile(log.file, info):
		// It was removed or replaced, and the runtime still writes to it.
		log.size, log.file, log.measuredAt = 0, nil, now
		return pollInterval, true
	}
	grown, elapsed := info.Size()-log.size, now.Sub(log.measuredAt)
	log.size, log.file, log.measuredAt = info.Size(), info, now
	if grown != 0 {
		log.grewAt = now
	}
	if log.size >= r.maxSize {
		log.size, log.file = 0, nil
		return checkInterval(r.maxSize, grown, elapsed), true
	}
	if now.Sub(log.grewAt) < idleAfter {
		return checkInterval(r.maxSize-log.size, grown, elapsed), false
	}
	var watched bool
	log.unwatch, watched = r.changes.onLogChange(log.path, func() { r.markChanged(log) })
	// A write just before the watch began raised no event.
	if info, err := os.Lstat(log.path); watched && err == nil && info.Size() == log.size && os.SameFile(log.file, info) {
		return max(r.interval, resyncInterval), false
	}
	return pollInterval, false
}

// checkInterval returns half the time in which a log would grow by remaining bytes at its latest rate.
func checkInterval(remaining, grown int64, elapsed time.Duration) time.Duration {
	if grown <= 0 {
		return pollInterval
	}
	half := float64(elapsed) * float64(remaining) / float64(grown) / 2
	return max(time.Duration(min(half, float64(pollInterval))), minInterval)
}

func (r *Rotator) rotate(ctx context.Context, log *trackedLog, delay time.Duration) {
	err := rotate(ctx, r.runtime, log.containerID, log.path, r.maxFiles)
	log.uncompressed.Store(true)
	if err == nil {
		log.retry = nil
	} else if log.retry == nil {
		log.retry = new(wake.Backoff(pollInterval, r.interval))
		if r.isTracked(log) {
			slog.Warn("Cannot rotate a container's log", "path", log.path, "err", err)
		}
	}
	if log.retry != nil {
		delay = log.retry.Step()
	}
	r.release(log, delay)
	r.wake.Send()
	r.rotated.Send()
}

func (r *Rotator) release(log *trackedLog, delay time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if log.changed {
		delay = min(delay, pollInterval)
	}
	log.busy, log.due = false, alignedTime(delay)
}

// markChanged schedules a check of an idle log for which inotify has fired.
func (r *Rotator) markChanged(log *trackedLog) {
	r.mu.Lock()
	defer r.mu.Unlock()
	log.changed, log.due = true, alignedTime(pollInterval)
	if !log.busy {
		log.measuredAt = time.Now() // The idle time must not lower its measured rate.
	}
	// Each wake-up scans all logs, so skip it if the timer already fires in time.
	if r.wakesAt.IsZero() || log.due.Before(r.wakesAt) {
		r.wake.Send()
	}
}

// alignedTime returns a time at most delay from now. A delay of pollInterval or more ends on a multiple of its
// length, so that logs with the same delay share a wake-up.
func alignedTime(delay time.Duration) time.Time {
	now := time.Now()
	if delay >= pollInterval {
		delay -= time.Duration(now.UnixNano()) % delay
	}
	return now.Add(delay)
}

// compress compresses rotated logs one at a time, in its own goroutine so that rotation does not wait for it.
func (r *Rotator) compress(ctx context.Context) {
	for wake.Sleep(ctx, forever, r.rotated) {
		began := time.Now()
		for _, log := range r.tracked() {
			if !log.uncompressed.Swap(false) {
				continue
			}
			if err := compressOld(log.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				slog.Warn("Cannot compress a container's rotated log", "path", log.path, "err", err)
			}
		}
		// Compression gets a tenth of a core. A container that logs constantly would otherwise use a whole one, on
		// files that are soon removed.
		wake.Sleep(ctx, min(9*time.Since(began), r.interval), nil)
	}
}
