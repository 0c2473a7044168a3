// Package sizes owns stock's two resize checkpoints: what each container was
// granted, and what it was last given. Without them, a stock kubelet that takes the
// node back restarts containers whose resizePolicy says so, and refuses pods whose
// resize was deferred.
package sizes

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/agent/resources/checkpoint"
	"keelson/internal/wake"
)

// gather is how long pods that come and go share one write, which by then is off their start.
// A write has every pod in it, so a full node waits longer, and spends no more of its time on them.
func gather(pods int) time.Duration {
	return max(5*time.Second, time.Duration(pods)*100*time.Millisecond)
}

// A Book holds both checkpoints in memory, and writes them in the background.
type Book struct {
	changed, resized wake.Signal

	mu                  sync.Mutex
	allocated, actuated page
}

// A page is one file.
type page struct {
	path string
	// An entry's map is replaced and never edited, so that a shallow copy can be encoded without the lock.
	entries map[types.UID]entry
	dirty   bool
}

type entry struct {
	ContainerResources map[string]v1.ResourceRequirements
}

type contents struct {
	Entries map[types.UID]entry `json:"entries,omitempty"`
}

type envelope struct {
	Data     string `json:"data"`
	Checksum uint64 `json:"checksum"`
}

// Open reads what either agent left in the root folder.
func Open(rootDir string) (*Book, error) {
	b := &Book{changed: wake.New(), resized: wake.New()}
	return b, errors.Join(
		b.allocated.load(filepath.Join(rootDir, "allocated_pods_state")),
		b.actuated.load(filepath.Join(rootDir, "actuated_pods_state")))
}

func (p *page) load(path string) error {
	p.path, p.entries = path, map[types.UID]entry{}
	var read contents
	found, err := checkpoint.Load(path, &envelope{}, func(e *envelope) error {
		if checkpoint.Sum(e.Data) != e.Checksum {
			return checkpoint.ErrChecksum
		}
		return json.Unmarshal([]byte(e.Data), &read)
	})
	if found {
		maps.Copy(p.entries, read.Entries)
	}
	return err
}

// Recorded returns what a container was granted and what it was last given. Either may be nil.
func (b *Book) Recorded(uid types.UID, container string) (allocated, actuated *v1.ResourceRequirements) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.allocated.get(uid, container), b.actuated.get(uid, container)
}

func (p *page) get(uid types.UID, container string) *v1.ResourceRequirements {
	if size, ok := p.entries[uid].ContainerResources[container]; ok {
		return &size
	}
	return nil
}

// Record notes a container's sizes, which the caller does not change afterwards. It does no I/O.
func (b *Book) Record(uid types.UID, container string, allocated, actuated v1.ResourceRequirements) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.set(&b.allocated, uid, container, allocated)
	b.set(&b.actuated, uid, container, actuated)
}

func (b *Book) set(p *page, uid types.UID, container string, size v1.ResourceRequirements) {
	same := func(x, y v1.ResourceList) bool { return maps.EqualFunc(x, y, resource.Quantity.Equal) }
	before, known := p.entries[uid].ContainerResources[container]
	if known && same(before.Requests, size.Requests) && same(before.Limits, size.Limits) {
		return
	}
	containers := map[string]v1.ResourceRequirements{}
	maps.Copy(containers, p.entries[uid].ContainerResources)
	containers[container] = size
	p.entries[uid], p.dirty = entry{containers}, true
	b.changed.Send()
	if known { // a wrong record is worse than none
		b.resized.Send()
	}
}

// Pods returns the pods that have a record.
func (b *Book) Pods() sets.Set[types.UID] {
	b.mu.Lock()
	defer b.mu.Unlock()
	return sets.KeySet(b.allocated.entries).Union(sets.KeySet(b.actuated.entries))
}

// Forget drops a pod's records.
func (b *Book) Forget(uid types.UID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, p := range []*page{&b.allocated, &b.actuated} {
		if _, known := p.entries[uid]; known {
			delete(p.entries, uid)
			p.dirty = true
			b.changed.Send()
		}
	}
}

// Run writes changes until ctx ends, and once more then.
func (b *Book) Run(ctx context.Context) error {
	for failing := false; ; {
		select {
		case <-ctx.Done():
		case <-b.changed:
		}
		b.mu.Lock()
		pods := len(b.allocated.entries)
		b.mu.Unlock()
		last := !wake.Sleep(ctx, gather(pods), b.resized)
		err := errors.Join(b.save(&b.allocated), b.save(&b.actuated))
		if err != nil && !failing {
			slog.Warn("Cannot write the resize checkpoints; going back to stock may restart containers", "err", err)
		}
		if failing = err != nil; last {
			return nil
		}
	}
}

func (b *Book) save(p *page) error {
	b.mu.Lock()
	if !p.dirty {
		b.mu.Unlock()
		return nil
	}
	snapshot := contents{maps.Clone(p.entries)}
	p.dirty = false
	b.mu.Unlock()

	data, err := json.Marshal(snapshot)
	if err == nil {
		err = checkpoint.Save(p.path, envelope{Data: string(data), Checksum: checkpoint.Sum(string(data))})
	}
	if err != nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		p.dirty = true
		b.changed.Send()
	}
	return err
}
