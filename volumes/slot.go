package volumes

import (
	"context"
	"fmt"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/steps"
)

// podVolumes is what is remembered of a pod between calls. It only saves work:
// all of it can be rebuilt from the API and the disk.
type podVolumes struct {
	life  context.Context
	end   context.CancelFunc
	slots map[string]*slot
}

// A slot runs the operations on one volume of one pod, one at a time and apart
// from the caller, who can then walk away from a system call that never returns.
type slot struct {
	// life ends when the pod is released.
	life  context.Context
	busy  chan struct{}
	ready atomic.Pointer[prepared]
	// onHost means that setting the volume up touches nothing in the pod's folder.
	onHost bool
	// device is set once the volume is known to be a raw one.
	device atomic.Bool
	// caller has the values of the latest Sync's context.
	caller atomic.Pointer[context.Context]
	plugin atomic.Pointer[plugin]
}

// attended is a slot's life, with the step of whoever now waits for its work.
type attended struct {
	context.Context
	slot *slot
}

func (a attended) Value(key any) any { return (*a.slot.caller.Load()).Value(key) }

func (v *Volumes) slot(uid types.UID, volume *v1.Volume) *slot {
	v.mu.Lock()
	defer v.mu.Unlock()
	p := v.pods[uid]
	if p == nil {
		p = &podVolumes{slots: map[string]*slot{}}
		p.life, p.end = context.WithCancel(context.Background())
		v.pods[uid] = p
	}
	if p.slots[volume.Name] == nil {
		p.slots[volume.Name] = &slot{life: p.life, busy: make(chan struct{}, 1), onHost: volume.HostPath != nil}
		p.slots[volume.Name].label(pluginOf(volume), false)
	}
	return p.slots[volume.Name]
}

// find returns a volume that has been set up, or nil.
func (v *Volumes) find(uid types.UID, name string) (*slot, *prepared) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if p := v.pods[uid]; p != nil && p.slots[name] != nil {
		return p.slots[name], p.slots[name].ready.Load()
	}
	return nil, nil
}

// forget cancels the work on a pod's volumes, and waits until none can touch its folder.
func (v *Volumes) forget(ctx context.Context, uid types.UID) error {
	v.mu.Lock()
	p := v.pods[uid]
	v.mu.Unlock()
	if p == nil {
		return nil
	}
	p.end()
	for name, s := range p.slots {
		if s.onHost && s.ready.Load() == nil {
			continue
		}
		err := s.run(ctx, func() error { return nil })
		if ready := s.ready.Load(); err == nil && ready != nil && ready.upkeep != nil {
			err = ready.upkeep.wait(ctx)
		}
		if err != nil {
			return fmt.Errorf("release volume %q: %w", name, err)
		}
	}
	v.mu.Lock()
	delete(v.pods, uid)
	v.mu.Unlock()
	return nil
}

// setUp runs under the pod's life and not the caller's context, so that long work,
// such as a change of ownership, is not begun anew after each timeout.
func (s *slot) setUp(ctx context.Context, r request, setUp func(context.Context, request) (*prepared, error)) (err error) {
	if s.ready.Load() == nil {
		var end func(error)
		ctx, end = steps.Start(ctx, "volume", r.volume.Name)
		defer func() { end(err) }()
	}
	s.caller.Store(new(context.WithoutCancel(ctx)))
	return s.run(ctx, func() error {
		if r.before = s.ready.Load(); r.before != nil && r.before.contents == nil {
			return nil
		}
		ready, err := setUp(attended{s.life, s}, r)
		if err == nil {
			s.ready.Store(ready)
		}
		return err
	})
}

func (s *slot) run(ctx context.Context, operation func() error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	select {
	case s.busy <- struct{}{}:
	case <-ctx.Done():
		return fmt.Errorf("an earlier operation on it has not finished: %w", ctx.Err())
	}
	done := make(chan error, 1)
	go func() {
		err := operation()
		<-s.busy
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("still in progress: %w", ctx.Err())
	}
}
