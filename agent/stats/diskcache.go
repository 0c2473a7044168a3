package stats

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"keelson/internal/wake"
)

const (
	// parallelMeasurements is how many measurements a refresh waits for at a time.
	parallelMeasurements = 4
	// measureWait is how long a refresh waits for one. A slower one continues, and is cached when it ends.
	measureWait = 5 * time.Second
	// evictionWait is how long a directory walk may delay the choice of a pod to evict.
	evictionWait = time.Minute
	// callTimeout limits a call to the runtime or to a volume's driver.
	callTimeout = 30 * time.Second
)

// A diskKind is a bit set of the kinds of thing that use disk space.
type diskKind uint16

const (
	layer diskKind = 1 << iota
	logs
	hostsFile
	// terminationLogs are a container's termination messages. runtimeFiles are what the runtime
	// creates on disk and mounts into it.
	terminationLogs
	runtimeFiles
	// A localVolume counts toward ephemeral storage, and a claimedVolume has a PersistentVolumeClaim.
	localVolume
	claimedVolume
	otherVolume
	// A runtimeStore is the runtime's folder of images or of writable layers.
	runtimeStore
	// deletedFiles are those that are still open. Finding them inspects every process, so only eviction does it.
	deletedFiles
	summaryKinds = runtimeStore<<1 - 1
	anyVolume    = localVolume | claimedVolume | otherVolume
)

// A diskKey names one thing that uses disk space. A runtimeStore has no pod.
type diskKey struct {
	pod  types.UID
	kind diskKind
	name string
}

// A target is a diskKey and the function that measures it. With an error, that may still return a lower bound.
type target struct {
	diskKey
	measure func(context.Context) (statsapi.FsStats, error)
}

// diskCache keeps the last usage of each key, and runs at most one measurement of a key at a time.
type diskCache struct {
	mu      sync.Mutex
	entries map[diskKey]*diskEntry
}

type diskEntry struct {
	// stats is nil until it is known. What it points to never changes.
	stats        *statsapi.FsStats
	began, ended time.Time
	// done is nil unless a measurement is under way.
	done chan struct{}
	// failed and slow describe the last measurement. After a slow one, refresh does not wait for the next.
	failed, slow bool
}

// entry returns a copy of a key's entry, which is zero if there is none.
func (d *diskCache) entry(k diskKey) diskEntry {
	d.mu.Lock()
	defer d.mu.Unlock()
	return ptr.Deref(d.entries[k], diskEntry{})
}

func (d *diskCache) get(k diskKey) *statsapi.FsStats { return d.entry(k).stats }

// storePartial caches what a running measurement has counted so far, where that exceeds the cached value.
func (d *diskCache) storePartial(k diskKey, partial statsapi.FsStats) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e := d.entries[k]; e != nil {
		raised := *cmp.Or(e.stats, &partial)
		raised.UsedBytes = new(max(ptr.Deref(raised.UsedBytes, 0), *partial.UsedBytes))
		raised.InodesUsed = new(max(ptr.Deref(raised.InodesUsed, 0), *partial.InodesUsed))
		e.stats = &raised
	}
}

// drop removes the entries that are stale, except those that are being measured.
func (d *diskCache) drop(stale func(diskKey) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.entries, func(k diskKey, e *diskEntry) bool { return e.done == nil && stale(k) })
}

// refresh measures the targets whose cached values are older than maxAge.
func (d *diskCache) refresh(ctx context.Context, targets []target, maxAge func(diskKind) time.Duration) {
	var waits errgroup.Group
	waits.SetLimit(parallelMeasurements)
	for _, t := range targets {
		if ctx.Err() == nil && time.Since(d.entry(t.diskKey).ended) >= maxAge(t.kind) {
			waits.Go(func() error {
				done, until := d.start(ctx, t)
				wake.Sleep(ctx, time.Until(until), done)
				return nil
			})
		}
	}
	_ = waits.Wait()
}

// coolingDown reports whether a target was measured too recently to measure it again. It pauses nine times
// as long as the last measurement took, up to a minute, so that a pod with many files does not occupy a CPU.
func (d *diskCache) coolingDown(t target) bool {
	e := d.entry(t.diskKey)
	return e.done == nil && time.Since(e.ended) < min(9*e.ended.Sub(e.began), time.Minute)
}

// await waits for a running measurement, until evictionWait after its start.
func (d *diskCache) await(ctx context.Context, k diskKey) {
	if e := d.entry(k); e.done != nil {
		wake.Sleep(ctx, evictionWait-time.Since(e.began), e.done)
	}
}

// start measures a target in the background, unless that is already running. until is when to stop waiting for it.
func (d *diskCache) start(ctx context.Context, t target) (done chan struct{}, until time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	e := d.entries[t.diskKey]
	if e == nil {
		e = &diskEntry{}
		d.entries[t.diskKey] = e
	}
	if e.done == nil {
		e.done, e.began = make(chan struct{}), time.Now()
		// Shutdown does not wait for this goroutine, since a system call on a dead mount cannot be cancelled.
		go d.measure(context.WithoutCancel(ctx), t, e)
	}
	if e.slow {
		return e.done, e.began
	}
	return e.done, e.began.Add(measureWait)
}

func (d *diskCache) measure(ctx context.Context, t target, e *diskEntry) {
	stats, err := t.measure(ctx)
	absent := errors.Is(err, fs.ErrNotExist) || errors.Is(err, errors.ErrUnsupported)
	failed := err != nil && !absent

	d.mu.Lock()
	if absent {
		e.stats = nil
	} else if stats.UsedBytes != nil || stats.InodesUsed != nil {
		e.stats = &stats
	}
	newlyFailed := failed && !e.failed
	close(e.done)
	e.done, e.ended, e.failed, e.slow = nil, time.Now(), failed, time.Since(e.began) > measureWait
	d.mu.Unlock()
	if newlyFailed {
		slog.Warn("Cannot measure disk usage", "podUID", t.pod, "of", t.name, "err", err)
	}
}
