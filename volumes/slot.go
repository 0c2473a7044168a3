package volumes

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/steps"
)

const (
	// A pod's projections follow refreshBurst edits at once, and then one in each refreshInterval.
	refreshBurst    = 5
	refreshInterval = time.Second
	// diskWorkers is how many volumes of one pod are written at a time. Each takes a thread and some descriptors.
	diskWorkers = 4
)

// podVolumes is what is remembered of a pod between calls. It only saves work:
// all of it can be rebuilt from the API and the disk.
type podVolumes struct {
	life  context.Context
	end   context.CancelFunc
	slots map[string]*slot
	// disk has an entry for each volume that is being written.
	disk      chan struct{}
	refreshes *rate.Limiter
}

// A slot runs the operations on one volume of one pod, one at a time. They run in a
// goroutine of their own, so the caller can give up on a system call that never returns.
type slot struct {
	// life ends when the pod is released.
	life  context.Context
	busy  chan struct{}
	disk  chan struct{}
	ready atomic.Pointer[prepared]
	// request is that of the latest Sync.
	request atomic.Pointer[request]
	// unchecked means that Run should check the volume, and damaged that it has found it in need of repair.
	unchecked, damaged atomic.Bool
	// failedWrites counts the writes in a row that did not leave a projection as it should be.
	failedWrites atomic.Int32
	// pollAt is when Run checks a volume that it could not watch or found busy, or zero. Only Run uses it.
	pollAt time.Time
	// onHost means that setting the volume up touches nothing in the pod's folder.
	onHost bool
	// device is set once the volume is known to be a raw one.
	device atomic.Bool
	// caller has the values of the latest Sync's context.
	caller atomic.Pointer[context.Context]
	plugin atomic.Pointer[plugin]
}

// attended is a context that ends with the slot's life. Its values are those of the latest
// caller, so that progress is reported to whoever waits for the work now.
type attended struct {
	context.Context
	slot *slot
}

func (a attended) Value(key any) any { return (*a.slot.caller.Load()).Value(key) }

func (v *Volumes) pod(uid types.UID) *podVolumes {
	v.mu.Lock()
	defer v.mu.Unlock()
	p := v.pods[uid]
	if p == nil {
		p = &podVolumes{slots: map[string]*slot{}, disk: make(chan struct{}, diskWorkers), refreshes: rate.NewLimiter(rate.Every(refreshInterval), refreshBurst)}
		p.life, p.end = context.WithCancel(context.Background())
		v.pods[uid] = p
	}
	return p
}

func (v *Volumes) slot(p *podVolumes, volume *v1.Volume) *slot {
	v.mu.Lock()
	defer v.mu.Unlock()
	if p.slots[volume.Name] == nil {
		p.slots[volume.Name] = &slot{life: p.life, disk: p.disk, busy: make(chan struct{}, 1), onHost: volume.HostPath != nil}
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

// update sets a volume up, refreshes or repairs it. The work runs under the pod's life and not the
// caller's context, so that long work, such as a change of ownership, is not begun anew after each timeout.
func (v *Volumes) update(ctx context.Context, s *slot) (err error) {
	if ready := s.ready.Load(); ready == nil || ready.contents == nil {
		var end func(error)
		ctx, end = steps.Start(ctx, "volume", s.request.Load().volume.Name)
		defer func() { end(err) }()
	}
	s.caller.Store(new(context.WithoutCancel(ctx)))
	return s.run(ctx, func() error {
		r := *s.request.Load()
		if r.before = s.ready.Load(); r.before != nil && r.before.isDone() {
			return nil
		}
		ready, err := v.timedSetUp(attended{s.life, s}, r)
		if err != nil {
			return err
		}
		s.ready.Store(ready)
		if s.damaged.Swap(false) || r.before == nil || ready.contents == nil {
			v.checkSoon(s)
		}
		return nil
	})
}

// useDisk waits for a turn among the pod's diskWorkers, and returns the function that ends it.
func (s *slot) useDisk() (done func()) {
	s.disk <- struct{}{}
	return func() { <-s.disk }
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
