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
	"k8s.io/apimachinery/pkg/util/sets"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

const (
	// sideBySide is how many measurements a pass waits for at a time.
	sideBySide = 4
	// diskPatience is how long one of them holds up a pass. It goes on afterwards, and counts when it ends.
	diskPatience = 5 * time.Second
	// walkPatience is how long a walk may hold up the choice of a pod to evict.
	walkPatience = time.Minute
	// callTimeout bounds a question to the runtime or a volume's driver.
	callTimeout = 30 * time.Second
)

// A kind is a set of the sorts of thing that take up disk.
type kind uint16

const (
	layer kind = 1 << iota
	logs
	hostsFile
	// messages are a container's termination messages, and runtimeFiles what the runtime mounts into it from the disk.
	messages
	runtimeFiles
	// A localVolume counts toward ephemeral storage, and a claimedVolume has a PersistentVolumeClaim.
	localVolume
	claimedVolume
	otherVolume
	store
	// deletedFiles are those that are still open. A search looks at each process, so no request starts one.
	deletedFiles
	everything = store<<1 - 1
	anyVolume  = localVolume | claimedVolume | otherVolume
)

// A key names one thing that takes up disk. The runtime's stores have no pod.
type key struct {
	pod  types.UID
	kind kind
	name string
}

// A target is a thing and the way to measure it. With an error, it may still give a lower bound.
type target struct {
	key
	// timeout is zero for a walk.
	timeout time.Duration
	measure func(context.Context) (statsapi.FsStats, error)
}

// disk keeps the last figures of each thing, and has at most one measurement of it under way.
type disk struct {
	mu      sync.Mutex
	entries map[key]*entry
}

type entry struct {
	// stats is nil until it is known. What it points to never changes.
	stats        *statsapi.FsStats
	began, ended time.Time
	// done is nil unless a measurement is under way.
	done chan struct{}
	// These tell of the last measurement. After a slow one, nobody waits for the next.
	failed, slow bool
}

func newDisk() *disk { return &disk{entries: map[key]*entry{}} }

func (d *disk) get(k key) *statsapi.FsStats {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e := d.entries[k]; e != nil {
		return e.stats
	}
	return nil
}

// raise takes what a measurement has counted so far, if that is more than the last one found.
func (d *disk) raise(k key, partial statsapi.FsStats) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e := d.entries[k]; e != nil {
		raised := *cmp.Or(e.stats, &partial)
		raised.UsedBytes, raised.InodesUsed = new(max(value(raised.UsedBytes), *partial.UsedBytes)), new(max(value(raised.InodesUsed), *partial.InodesUsed))
		e.stats = &raised
	}
}

// keep forgets the things of all other pods.
func (d *disk) keep(pods sets.Set[types.UID]) {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.entries, func(k key, e *entry) bool { return k.pod != "" && e.done == nil && !pods.Has(k.pod) })
}

// drop forgets the things of some kinds in these pods that are not among targets.
func (d *disk) drop(pods sets.Set[types.UID], k kind, targets []target) {
	current := sets.New[key]()
	for _, t := range targets {
		current.Insert(t.key)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.entries, func(known key, e *entry) bool {
		return known.kind&k != 0 && e.done == nil && pods.Has(known.pod) && !current.Has(known)
	})
}

// refresh measures the targets whose figures are older than they may be.
func (d *disk) refresh(ctx context.Context, targets []target, lasts func(kind) time.Duration) {
	var waits errgroup.Group
	waits.SetLimit(sideBySide)
	for _, t := range targets {
		if ctx.Err() != nil || d.fresh(t.key, lasts(t.kind)) {
			continue
		}
		waits.Go(func() error {
			done, until := d.start(ctx, t)
			patience := time.NewTimer(time.Until(until))
			defer patience.Stop()
			select {
			case <-done:
			case <-patience.C:
			case <-ctx.Done():
			}
			return nil
		})
	}
	_ = waits.Wait()
}

func (d *disk) fresh(k key, lasts time.Duration) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	e := d.entries[k]
	return e != nil && time.Since(e.ended) < lasts
}

// resting reports whether to leave a thing alone for now: for nine times as long as
// it last took, up to a minute, so that a pod's many files do not take a core.
func (d *disk) resting(t target) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	e := d.entries[t.key]
	return e != nil && e.done == nil && time.Since(e.ended) < min(9*e.ended.Sub(e.began), time.Minute)
}

// await waits for a measurement that is under way, until it is walkPatience old.
func (d *disk) await(ctx context.Context, k key) {
	var e entry
	d.mu.Lock()
	if known := d.entries[k]; known != nil {
		e = *known
	}
	d.mu.Unlock()
	if e.done != nil {
		select {
		case <-e.done:
		case <-time.After(walkPatience - time.Since(e.began)):
		case <-ctx.Done():
		}
	}
}

// start begins to measure a target, unless that is under way, and says until when to wait for it.
func (d *disk) start(ctx context.Context, t target) (done <-chan struct{}, until time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	e := d.entries[t.key]
	if e == nil {
		e = &entry{}
		d.entries[t.key] = e
	}
	if e.done == nil {
		e.done, e.began = make(chan struct{}), time.Now()
		// Nothing waits for this at shutdown, since a call on a dead mount cannot be ended.
		go d.measure(context.WithoutCancel(ctx), t, e)
	}
	if e.slow {
		return e.done, e.began
	}
	return e.done, e.began.Add(diskPatience)
}

func (d *disk) measure(ctx context.Context, t target, e *entry) {
	if t.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, t.timeout)
		defer cancel()
	}
	stats, err := t.measure(ctx)
	absent := errors.Is(err, fs.ErrNotExist) || errors.Is(err, errors.ErrUnsupported)
	failed := err != nil && !absent

	d.mu.Lock()
	if absent {
		e.stats = nil
	} else if stats.UsedBytes != nil || stats.InodesUsed != nil {
		e.stats = &stats
	}
	news := failed && !e.failed
	close(e.done)
	e.done, e.ended, e.failed, e.slow = nil, time.Now(), failed, time.Since(e.began) > diskPatience
	d.mu.Unlock()
	if news {
		slog.Warn("Cannot measure disk usage", "podUID", t.pod, "of", t.name, "err", err)
	}
}
