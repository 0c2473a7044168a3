// Package sizes keeps stock's two checkpoints for in-place resize: the allocated and the actuated resources of
// each container and pod. Without them, a stock kubelet that takes the node back restarts containers whose resizePolicy
// says so, and rejects pods whose resize was deferred. Stock's counterpart is the allocation manager's state.
//
// The container name "" stands for the resources at pod level.
package sizes

import (
	"cmp"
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

// batchDelay is how long new and removed pods are collected for one write, which keeps it off their start
// path. Each write contains every pod, so the delay grows with their number, and the bytes per second do not.
func batchDelay(pods int) time.Duration {
	return max(5*time.Second, time.Duration(pods)*100*time.Millisecond)
}

// Checkpoints holds both checkpoints in memory, and writes them in the background.
type Checkpoints struct {
	changed, resized wake.Signal

	mu                  sync.Mutex
	allocated, actuated stateFile
}

// A stateFile is one of the two checkpoints.
type stateFile struct {
	path string
	// What a podResources refers to is replaced, never edited, so a shallow copy can be encoded without the lock.
	entries map[types.UID]podResources
	dirty   bool
}

type podResources struct {
	ContainerResources map[string]v1.ResourceRequirements
	// Stock 1.34 ignores this field.
	PodLevelResources *v1.ResourceRequirements `json:",omitempty"`
}

type checkpointData struct {
	Entries map[types.UID]podResources `json:"entries,omitempty"`
}

type checkpointFile struct {
	Data     string `json:"data"`
	Checksum uint64 `json:"checksum"`
}

// Open reads the checkpoints in the root folder, whether Keelson or stock wrote them.
func Open(rootDir string) (*Checkpoints, error) {
	c := &Checkpoints{changed: wake.New(), resized: wake.New()}
	return c, errors.Join(
		c.allocated.load(filepath.Join(rootDir, "allocated_pods_state")),
		c.actuated.load(filepath.Join(rootDir, "actuated_pods_state")))
}

func (f *stateFile) load(path string) error {
	f.path, f.entries = path, map[types.UID]podResources{}
	var read checkpointData
	found, err := checkpoint.Load(path, &checkpointFile{}, func(file *checkpointFile) error {
		if checkpoint.Sum(file.Data) != file.Checksum {
			return checkpoint.ErrChecksum
		}
		return json.Unmarshal([]byte(file.Data), &read)
	})
	if found {
		maps.Copy(f.entries, read.Entries)
	}
	return err
}

// Recorded returns a container's allocated and actuated resources. Either may be nil. At pod level they are
// empty, and not nil, for a pod that was recorded without any.
func (c *Checkpoints) Recorded(uid types.UID, container string) (allocated, actuated *v1.ResourceRequirements) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.allocated.get(uid, container), c.actuated.get(uid, container)
}

func (f *stateFile) get(uid types.UID, container string) *v1.ResourceRequirements {
	entry, known := f.entries[uid]
	if size, ok := entry.ContainerResources[container]; ok {
		return &size
	} else if known && container == "" {
		return cmp.Or(entry.PodLevelResources, &v1.ResourceRequirements{})
	}
	return nil
}

// Record sets a container's resources, which the caller must not change afterwards. It does no I/O.
func (c *Checkpoints) Record(uid types.UID, container string, allocated, actuated v1.ResourceRequirements) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.set(&c.allocated, uid, container, allocated)
	c.set(&c.actuated, uid, container, actuated)
}

func (c *Checkpoints) set(f *stateFile, uid types.UID, container string, size v1.ResourceRequirements) {
	same := func(x, y v1.ResourceList) bool { return maps.EqualFunc(x, y, resource.Quantity.Equal) }
	before := f.get(uid, container)
	if before != nil && same(before.Requests, size.Requests) && same(before.Limits, size.Limits) {
		return
	}
	entry := f.entries[uid]
	if container == "" {
		entry.PodLevelResources = new(size)
	} else {
		containers := map[string]v1.ResourceRequirements{}
		maps.Copy(containers, entry.ContainerResources)
		containers[container], entry.ContainerResources = size, containers
	}
	f.entries[uid], f.dirty = entry, true
	c.changed.Send()
	if before != nil { // a stale entry is worse than a missing one, so skip the batch delay
		c.resized.Send()
	}
}

// Pods returns the pods that have a record.
func (c *Checkpoints) Pods() sets.Set[types.UID] {
	c.mu.Lock()
	defer c.mu.Unlock()
	return sets.KeySet(c.allocated.entries).Union(sets.KeySet(c.actuated.entries))
}

// Forget drops a pod's records.
func (c *Checkpoints) Forget(uid types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, f := range []*stateFile{&c.allocated, &c.actuated} {
		if _, known := f.entries[uid]; known {
			delete(f.entries, uid)
			f.dirty = true
			c.changed.Send()
		}
	}
}

// Run writes changes until ctx ends, and then once more.
func (c *Checkpoints) Run(ctx context.Context) error {
	for failing := false; ; {
		select {
		case <-ctx.Done():
		case <-c.changed:
		}
		c.mu.Lock()
		pods := len(c.allocated.entries)
		c.mu.Unlock()
		last := !wake.Sleep(ctx, batchDelay(pods), c.resized)
		err := errors.Join(c.save(&c.allocated), c.save(&c.actuated))
		if err != nil && !failing {
			slog.Warn("Cannot write the resize checkpoints; going back to stock may restart containers", "err", err)
		}
		if failing = err != nil; last {
			return nil
		}
	}
}

func (c *Checkpoints) save(f *stateFile) error {
	c.mu.Lock()
	if !f.dirty {
		c.mu.Unlock()
		return nil
	}
	snapshot := checkpointData{maps.Clone(f.entries)}
	f.dirty = false
	c.mu.Unlock()

	data, err := json.Marshal(snapshot)
	if err == nil {
		err = checkpoint.Save(f.path, checkpointFile{Data: string(data), Checksum: checkpoint.Sum(string(data))})
	}
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		f.dirty = true
		c.changed.Send()
	}
	return err
}
