package volumes

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/steps"
)

const (
	// A pod's volumes are refreshed at once up to refreshBurst times, and after that once per refreshInterval.
	refreshBurst    = 5
	refreshInterval = time.Second
	// maxDiskWrites is how many volumes of one pod are written at a time. Each write takes a thread
	// and some file descriptors.
	maxDiskWrites = 4
)

// podState caches the state of a pod's volumes between calls. All of it can be rebuilt from the API and the disk.
type podState struct {
	ctx     context.Context
	cancel  context.CancelFunc
	volumes map[string]*volumeState
	// diskWrites is a semaphore of maxDiskWrites.
	diskWrites chan struct{}
	refreshes  *rate.Limiter
}

// A volumeState is the state of one volume of one pod. Its run method serializes the operations on the volume.
type volumeState struct {
	// podCtx is cancelled when the pod's tear-down begins.
	podCtx     context.Context
	busy       *semaphore.Weighted
	diskWrites chan struct{}
	ready      atomic.Pointer[mountedVolume]
	// request is from the latest Sync.
	request atomic.Pointer[request]
	// needsCheck asks Run to check the volume. damaged means that the last check found that it needs repair.
	needsCheck, damaged atomic.Bool
	// failedWrites counts the consecutive writes after which a projection's files were still wrong.
	failedWrites atomic.Int32
	// pollAt is when Run next checks a volume that it could not watch or that was busy, or zero. Only Run uses it.
	pollAt        time.Time
	outsidePodDir bool
	// wanted is when Sync first saw the volume.
	wanted time.Time
	// device is set once the volume is known to be a raw block volume.
	device atomic.Bool
	// callerCtx carries the values of the latest caller's context.
	callerCtx atomic.Pointer[context.Context]
	labels    atomic.Pointer[metricLabels]
}

// An operationContext is cancelled with podCtx, but has the values of callerCtx. An operation can outlive
// the call that started it, and its progress must go to the step recorder of the call that is waiting now.
type operationContext struct {
	context.Context
	state *volumeState
}

func (c operationContext) Value(key any) any { return (*c.state.callerCtx.Load()).Value(key) }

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
		s = &volumeState{podCtx: p.ctx, diskWrites: p.diskWrites, busy: semaphore.NewWeighted(1), outsidePodDir: k.outsidePodDir, wanted: time.Now()}
		// Set-up supplies the plugin of a claim, and that of a CSI volume, whose label includes the driver.
		if s.setPlugin("N/A", false); k.plugin != "" && k.plugin != csiPlugin {
			s.setPlugin(k.plugin, false)
		}
		p.volumes[volume.Name] = s
	}
	return s
}

// find returns a volume's state, and the result of its last set-up. Either may be nil.
func (v *Volumes) find(uid types.UID, name string) (*volumeState, *mountedVolume) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if p := v.pods[uid]; p != nil && p.volumes[name] != nil {
		return p.volumes[name], p.volumes[name].ready.Load()
	}
	return nil, nil
}

// cancelOperations cancels the operations on a pod's volumes, waits for those that may write in
// the pod's directory, and drops the pod's state.
func (v *Volumes) cancelOperations(ctx context.Context, uid types.UID) error {
	p := v.podState(uid)
	p.cancel()
	for name, s := range p.volumes {
		if s.outsidePodDir && s.ready.Load() == nil {
			continue
		}
		if err := s.run(ctx, func() error { return nil }); err != nil {
			return fmt.Errorf("release volume %q: %w", name, err)
		}
		if ready := s.ready.Load(); ready != nil && ready.resync != nil {
			if err := ready.resync.busy.Acquire(ctx, 1); err != nil {
				return fmt.Errorf("release volume %q: a call to its driver has not finished: %w", name, err)
			}
			ready.resync.busy.Release(1)
		}
	}
	v.mu.Lock()
	delete(v.pods, uid)
	v.mu.Unlock()
	return nil
}

// reconcile sets up, refreshes or repairs a volume. The operation is not cancelled with ctx, so
// that a long one, such as a recursive chown, does not start over after each timeout.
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
		began := time.Now()
		ready, err := v.setUp(operationContext{s.podCtx, s}, r)
		// The metric counts each attempt at the first mount, and no later refresh.
		if labels := s.labels.Load(); r.previous == nil && s.podCtx.Err() == nil {
			if v.observe(labels.plugin, "volume_mount", labels.migrated, began, err); err == nil {
				v.waits.WithLabelValues(labels.plugin, "overall_volume_mount").Observe(time.Since(s.wanted).Seconds())
			}
		}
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

// acquireDisk waits until the pod has fewer than maxDiskWrites writes in progress. Call done after the write.
func (s *volumeState) acquireDisk() (done func()) {
	s.diskWrites <- struct{}{}
	return func() { <-s.diskWrites }
}

// run waits for the previous operation on the volume, and then runs this one. It does so in a new goroutine,
// so that the caller can give up on a system call that never returns.
func (s *volumeState) run(ctx context.Context, operation func() error) error {
	ctx, cancel := context.WithTimeout(ctx, operationTimeout)
	defer cancel()
	if err := s.busy.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("an earlier operation on it has not finished: %w", err)
	}
	done := make(chan error, 1)
	go func() {
		err := operation()
		s.busy.Release(1)
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("still in progress: %w", ctx.Err())
	}
}
