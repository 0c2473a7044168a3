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
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
)

const (
	// pace is the longest that a growing log goes unmeasured. Logs that grow
	// slowly are all measured on the same beat.
	pace = 250 * time.Millisecond
	// minGap is the shortest.
	minGap = 10 * time.Millisecond
	// lull is how long a log stays on the beat after it last grew. For one that is
	// written every second, that is far cheaper than a wake-up for each line.
	lull = 2 * time.Second
	// backstop is how often a log that inotify watches is measured all the same.
	backstop = time.Minute
)

// A Rotator keeps the logs of running containers within their size.
//
// One timer serves all logs. A log that grows is measured again before it can
// fill at its present rate. One that has fallen quiet is left to inotify. One
// that cannot be measured is tried again after the interval, and one that cannot
// be rotated after gaps that grow to that. A log that was removed is begun again.
type Rotator struct {
	runtime  Runtime
	maxSize  int64
	maxFiles int
	interval time.Duration

	changes       *notifier
	wake, rotated wake.Signal

	mu   sync.Mutex
	logs map[string]*tracked
	// wakesAt is what the timer is set for, or zero.
	wakesAt time.Time
}

// tracked is the log of one running container.
type tracked struct {
	containerID, path string

	// These belong to whoever has set busy, and otherwise to Rotator.mu.
	size int64
	// file is the one that the runtime was last seen to have, or nil after a rotation.
	file               fs.FileInfo
	retry              *wait.Backoff
	measuredAt, grewAt time.Time
	unwatch            func()

	// Rotator.mu guards these.
	due time.Time
	// busy is set while the log is measured or rotated, and stirred if it changed meanwhile.
	busy, stirred bool
	uncompressed  bool
}

// NewRotator returns a rotator that keeps at most maxFiles files for each
// container, of about maxSize bytes each. A maxSize below one is no limit.
func NewRotator(runtime Runtime, maxSize int64, maxFiles int, interval time.Duration) *Rotator {
	if maxSize < 1 {
		maxSize = math.MaxInt64
	}
	return &Rotator{
		runtime: runtime, maxSize: maxSize, maxFiles: maxFiles, interval: max(interval, pace),
		changes: &notifier{}, wake: wake.New(), rotated: wake.New(), logs: map[string]*tracked{},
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
	r.logs[containerID] = &tracked{containerID: containerID, path: logPath, measuredAt: now, due: now.Add(minGap), unwatch: func() {}}
	r.wake.Send()
}

// Forget stops rotating a container's log.
func (r *Rotator) Forget(containerID string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.logs, containerID)
}

func (r *Rotator) tracks(log *tracked) bool {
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
	timer := time.NewTimer(0)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-r.wake:
		case <-timer.C:
		}
		for _, log := range r.takeDue() {
			if gap, full := r.measure(log); full {
				// A container whose runtime call hangs holds up no other.
				work.Go(func() { r.rotate(ctx, log, gap) })
			} else {
				r.release(log, gap)
			}
		}
		timer.Stop()
		if next, ok := r.nextDue(); ok {
			timer.Reset(time.Until(next))
		}
	}
}

func (r *Rotator) takeDue() (due []*tracked) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for _, log := range r.logs {
		if !log.busy && !log.due.After(now) {
			log.busy, log.stirred = true, false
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

// measure returns how soon to look at a log again, and whether it needs a new file first.
func (r *Rotator) measure(log *tracked) (gap time.Duration, full bool) {
	log.unwatch()
	info, err := os.Lstat(log.path)
	now := time.Now()
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist), err == nil && !info.Mode().IsRegular():
		return r.interval, false
	case err != nil, log.file != nil && !os.SameFile(log.file, info):
		// It was removed or replaced, and the runtime still writes to it.
		log.size, log.file, log.measuredAt = 0, nil, now
		return pace, true
	}
	grown, elapsed := info.Size()-log.size, now.Sub(log.measuredAt)
	log.size, log.file, log.measuredAt = info.Size(), info, now
	if grown != 0 {
		log.grewAt = now
	}
	if log.size >= r.maxSize {
		log.size, log.file = 0, nil
		return gapBefore(r.maxSize, grown, elapsed), true
	}
	if now.Sub(log.grewAt) < lull {
		return gapBefore(r.maxSize-log.size, grown, elapsed), false
	}
	var watched bool
	log.unwatch, watched = r.changes.onLogChange(log.path, func() { r.stir(log) })
	// A write just before the watch began raised no event.
	if info, err := os.Lstat(log.path); watched && err == nil && info.Size() == log.size && os.SameFile(log.file, info) {
		return max(r.interval, backstop), false
	}
	return pace, false
}

// gapBefore returns half the time in which a log would use up its room, if it
// went on growing as it just has.
func gapBefore(room, grown int64, elapsed time.Duration) time.Duration {
	if grown <= 0 {
		return pace
	}
	half := float64(elapsed) * float64(room) / float64(grown) / 2
	return max(time.Duration(min(half, float64(pace))), minGap)
}

func (r *Rotator) rotate(ctx context.Context, log *tracked, gap time.Duration) {
	err := rotate(ctx, r.runtime, log.containerID, log.path, r.maxFiles)
	r.mu.Lock()
	log.uncompressed = true
	r.mu.Unlock()
	if err == nil {
		log.retry = nil
	} else if log.retry == nil {
		log.retry = &wait.Backoff{Duration: pace, Factor: 2, Steps: math.MaxInt, Cap: r.interval}
		if r.tracks(log) {
			slog.Warn("Cannot rotate a container's log", "path", log.path, "err", err)
		}
	}
	if log.retry != nil {
		gap = log.retry.Step()
	}
	r.release(log, gap)
	r.wake.Send()
	r.rotated.Send()
}

func (r *Rotator) release(log *tracked, gap time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if log.stirred {
		gap = min(gap, pace)
	}
	log.busy, log.due = false, after(gap)
}

// stir notes that a quiet log has changed.
func (r *Rotator) stir(log *tracked) {
	r.mu.Lock()
	defer r.mu.Unlock()
	log.stirred, log.due = true, after(pace)
	if !log.busy {
		log.measuredAt = time.Now() // Its rate is reckoned from now, without the silence before.
	}
	// Each wake-up looks through all logs, and the coming beat is usually set already.
	if r.wakesAt.IsZero() || log.due.Before(r.wakesAt) {
		r.wake.Send()
	}
}

// after returns a time at most gap from now. Gaps of pace or more end on a
// multiple of their length, so that the logs that have them share a wake-up.
func after(gap time.Duration) time.Time {
	now := time.Now()
	if gap >= pace {
		gap -= time.Duration(now.UnixNano()) % gap
	}
	return now.Add(gap)
}

// compress works through the rotated logs one at a time and apart from
// rotation, which must not wait for it.
func (r *Rotator) compress(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.rotated:
		}
		r.mu.Lock()
		pending := slices.DeleteFunc(slices.Collect(maps.Values(r.logs)), func(log *tracked) bool { return !log.uncompressed })
		for _, log := range pending {
			log.uncompressed = false
		}
		r.mu.Unlock()
		began := time.Now()
		for _, log := range pending {
			if err := compressOld(log.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				slog.Warn("Cannot compress a container's rotated log", "path", log.path, "err", err)
			}
		}
		// A container that prints without pause would otherwise take a core, for files that soon go.
		wake.Sleep(ctx, min(9*time.Since(began), r.interval), nil)
	}
}
