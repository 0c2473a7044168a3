package volumes

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// A Usage describes how to measure the disk usage of one volume of a pod.
type Usage struct {
	// Name is the volume's name in the pod.
	Name string
	// Claim is the name of its PersistentVolumeClaim, or "".
	Claim string
	// Ephemeral means that it counts toward the pod's ephemeral storage.
	Ephemeral bool
	// Measure calls statfs or the CSI driver, and returns when ctx ends even if they hang. It is nil if
	// Dir must be walked instead. Its error is errors.ErrUnsupported if the driver reports no statistics.
	Measure func(ctx context.Context) (statsapi.FsStats, error)
	Dir     string
}

// Usage returns those of a pod's volumes that are set up and can be measured. It does no I/O.
func (v *Volumes) Usage(uid types.UID) []Usage {
	v.mu.Lock()
	defer v.mu.Unlock()
	var all []Usage
	if p := v.pods[uid]; p != nil && p.ctx.Err() == nil {
		for name, s := range p.volumes {
			if ready := s.ready.Load(); ready != nil && (ready.ephemeral || ready.measure != nil) {
				all = append(all, Usage{Name: name, Claim: ready.Claim, Ephemeral: ready.ephemeral, Measure: ready.measure, Dir: ready.Path})
			}
		}
	}
	slices.SortFunc(all, func(a, b Usage) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// measureMount returns a Measure for the file system at dir.
func measureMount(dir string) func(context.Context) (statsapi.FsStats, error) {
	return singleFlight(dir, func() (statsapi.FsStats, error) {
		var info unix.Statfs_t
		if err := unix.Statfs(dir, &info); err != nil {
			return statsapi.FsStats{}, fmt.Errorf("statfs %s: %w", dir, err)
		}
		block := uint64(info.Bsize)
		return statsapi.FsStats{
			Time: metav1.Now(), CapacityBytes: new(info.Blocks * block), AvailableBytes: new(info.Bavail * block), UsedBytes: new((info.Blocks - info.Bfree) * block),
			Inodes: new(info.Files), InodesFree: new(info.Ffree), InodesUsed: new(info.Files - info.Ffree),
		}, nil
	})
}

// singleFlight makes callers share one call of measure, and lets them stop waiting for it. So a
// file server that hangs blocks one thread, however often it is measured. Unlike
// x/sync/singleflight, it keeps nothing for a caller that has left.
func singleFlight(path string, measure func() (statsapi.FsStats, error)) func(context.Context) (statsapi.FsStats, error) {
	type call struct {
		done  chan struct{}
		stats statsapi.FsStats
		err   error
	}
	var mu sync.Mutex
	var pending *call
	return func(ctx context.Context) (statsapi.FsStats, error) {
		mu.Lock()
		c := pending
		if c == nil {
			c = &call{done: make(chan struct{})}
			pending = c
			go func() {
				c.stats, c.err = measure()
				mu.Lock()
				defer mu.Unlock()
				pending = nil
				close(c.done)
			}()
		}
		mu.Unlock()
		select {
		case <-c.done:
			return c.stats, c.err
		case <-ctx.Done():
			return statsapi.FsStats{}, fmt.Errorf("the volume at %s does not answer: %w", path, ctx.Err())
		}
	}
}
