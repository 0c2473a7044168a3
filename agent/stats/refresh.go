package stats

import (
	"context"
	"sync"
	"time"
)

const (
	// containerPeriod is how long the disk usage of writable layers and logs is cached.
	containerPeriod = 30 * time.Second
	// After idleAfter without a request, the next request waits up to idleWait for fresh values.
	idleAfter, idleWait = 5 * time.Minute, time.Second
)

// refreshRequests collects what callers have asked to measure since the last refresh began.
type refreshRequests struct {
	mu    sync.Mutex
	kinds diskKind
	// done is closed when the next refresh ends.
	done        chan struct{}
	lastRequest map[diskKind]time.Time
}

// requestRefresh asks Run to measure these kinds. It waits only if nobody has asked for them in idleAfter.
func (s *Stats) requestRefresh(ctx context.Context, kinds diskKind) {
	if s.options.VolumePeriod < 0 {
		kinds &^= anyVolume
	}
	d := &s.requests
	d.mu.Lock()
	d.kinds |= kinds
	done, wasIdle := d.done, time.Since(d.lastRequest[kinds]) > idleAfter
	d.lastRequest[kinds] = time.Now()
	d.mu.Unlock()
	s.requested.Send()
	if wasIdle {
		select {
		case <-done:
		case <-time.After(idleWait):
		case <-ctx.Done():
		}
	}
}

// Run measures disk usage whenever a request finds the cached values too old, until ctx ends.
func (s *Stats) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.requested:
		}
		d := &s.requests
		d.mu.Lock()
		kinds, done := d.kinds, d.done
		d.kinds, d.done = 0, make(chan struct{})
		d.mu.Unlock()
		if n, err := s.cgroups(ctx); err == nil {
			s.disk.refresh(ctx, s.targets(n, s.runningPods(n), kinds), func(k diskKind) time.Duration {
				if k&anyVolume != 0 {
					return s.options.VolumePeriod
				}
				return containerPeriod
			})
		}
		close(done)
	}
}
