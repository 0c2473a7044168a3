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
	// maxDiskWrites is how many volumes of one pod are written at a time. Each takes a thread and some descriptors.
	maxDiskWrites = 4
)

// podState is what is remembered of a pod between calls. It only saves work:
// all of it can be rebuilt from the API and the disk.
type podState struct {
	ctx     context.Context
	cancel  context.CancelFunc
	volumes map[string]*volumeState
	// diskWrites has an entry for each volume that is being written.
	diskWrites chan struct{}
	refreshes  *rate.Limiter
}

// A volumeState runs the operations on one volume of one pod, one at a time. They run in a
// goroutine of their own, so the caller can give up on a system call that never returns.
type volumeState struct {
	// podCtx ends when the pod is released.
	podCtx     context.Context
	busy       chan struct{}
	diskWrites chan struct{}
	ready      atomic.Pointer[mountedVolume]
	// request is that of the latest Sync.
	request atomic.Pointer[request]
	// needsCheck means that Run should check the volume, and damaged that it has found it in need of repair.
	needsCheck, damaged atomic.Bool
	// failedWrites counts the writes in a row that did not leave a projection as it should be.
	failedWrites atomic.Int32
	// pollAt is when Run checks a volume that it could not watch or found busy, or zero. Only Run uses it.
	pollAt time.Time
	// outsidePodDir means that setting the volume up touches nothing in the pod's folder.
	outsidePodDir bool
	// device is set once the volume is known to be a raw one.
	device atomic.Bool
	// callerCtx has the values of the latest Sync's context.
	callerCtx atomic.Pointer[context.Context]
	labels    atomic.Pointer[metricLabels]
}

// operationContext is a context that ends with the slot's life. Its values are those of the latest
// caller, so that progress is reported to whoever waits for the work now.
type operationContext struct {
	context.Context
	state *volumeState
}

func (a operationContext) Value(key any) any { return (*a.state.callerCtx.Load()).Value(key) }

func (v *Volumes) podState(uid types.UID) *podState {
	v.mu.Lock()
	defer v.mu.Unlock()
	p := v.pods[uid]
	if p == nil {
		p = &podState{volumes: map[string]*volumeState{}, diskWrites: make(chan struct{}, maxDiskWrites), refreshes: rate.NewLimiter(rate.Every(refreshInterval), refreshBurst)}
		p.ctx, p.cancel = context.WithCancel(context.Background())
		v.pods[uid] = p
	}
	return p
}

func (v *Volumes) volumeState(p *podState, volume *v1.Volume) *volumeState {
	v.mu.Lock()
	defer v.mu.Unlock()
	s := p.volumes[volume.Name]
	if s == nil {
		k := kindOf(&volume.VolumeSource)
		s = &volumeState{podCtx: p.ctx, diskWrites: p.diskWrites, busy: make(chan struct{}, 1), outsidePodDir: k.outsidePodDir}
		// Set-up supplies the plugin of a claim, and that of a CSI volume, whose label includes the driver.
		if s.setPlugin("N/A", false); k.plugin != "" && k.plugin != csiPlugin {
			s.setPlugin(k.plugin, false)
		}
		p.volumes[volume.Name] = s
	}
	return s
}

// find returns a volume that has been set up, or nil.
func (v *Volumes) find(uid types.UID, name string) (*volumeState, *mountedVolume) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if p := v.pods[uid]; p != nil && p.volumes[name] != nil {
		return p.volumes[name], p.volumes[name].ready.Load()
	}
	return nil, nil
}

// cancelOperations cancels the work on a pod's volumes, and waits until none can touch its folder.
func (v *Volumes) cancelOperations(ctx context.Context, uid types.UID) error {
	v.mu.Lock()
	p := v.pods[uid]
	v.mu.Unlock()
	if p == nil {
		return nil
	}
	p.cancel()
	for name, s := range p.volumes {
		if s.outsidePodDir && s.ready.Load() == nil {
			continue
		}
		err := s.run(ctx, func() error { return nil })
		if ready := s.ready.Load(); err == nil && ready != nil && ready.resync != nil {
			err = ready.resync.wait(ctx)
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

// reconcile sets a volume up, refreshes or repairs it. The work runs under the pod's life and not the
// caller's context, so that long work, such as a change of ownership, is not begun anew after each timeout.
func (v *Volumes) reconcile(ctx context.Context, s *volumeState) (err error) {
	if ready := s.ready.Load(); ready == nil || ready.contents == nil {
		var end func(error)
		ctx, end = steps.Start(ctx, "volume", s.request.Load().volume.Name)
		defer func() { end(err) }()
	}
	s.callerCtx.Store(new(context.WithoutCancel(ctx)))
	return s.run(ctx, func() error {
		r := *s.request.Load()
		if r.previous = s.ready.Load(); r.previous != nil && r.previous.isUpToDate() {
			return nil
		}
		ready, err := v.timedSetUp(operationContext{s.podCtx, s}, r)
		if err != nil {
			return err
		}
		s.ready.Store(ready)
		if s.damaged.Swap(false) || r.previous == nil || ready.contents == nil {
			v.checkSoon(s)
		}
		return nil
	})
}

// acquireDisk waits for a turn among the pod's diskWorkers, and returns the function that ends it.
func (s *volumeState) acquireDisk() (done func()) {
	s.diskWrites <- struct{}{}
	return func() { <-s.diskWrites }
}

func (s *volumeState) run(ctx context.Context, operation func() error) error {
	ctx, cancel := context.WithTimeout(ctx, operationTimeout)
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
