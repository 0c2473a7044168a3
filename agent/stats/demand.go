package stats

import (
	"context"
	"sync"
	"time"
)

const (
	// containerPeriod is how long the figures of layers and logs last.
	containerPeriod = 30 * time.Second
	// After restAfter without a request, the next one waits up to wakePatience for new figures.
	restAfter, wakePatience = 5 * time.Minute, time.Second
)

// demand is what requests have asked for since the last pass began.
type demand struct {
	mu    sync.Mutex
	kinds kind
	// served is closed when the next pass ends.
	served chan struct{}
	asked  map[kind]time.Time
}

// want asks for a pass in the background.
func (s *Stats) want(ctx context.Context, kinds kind) {
	if s.options.VolumePeriod < 0 {
		kinds &^= anyVolume
	}
	d := &s.demand
	d.mu.Lock()
	d.kinds |= kinds
	served, rested := d.served, time.Since(d.asked[kinds]) > restAfter
	d.asked[kinds] = time.Now()
	d.mu.Unlock()
	s.newAsker.Send()
	if rested {
		select {
		case <-served:
		case <-time.After(wakePatience):
		case <-ctx.Done():
		}
	}
}

// Run measures disks whenever a request finds their figures old, until ctx ends.
func (s *Stats) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.newAsker:
		}
		d := &s.demand
		d.mu.Lock()
		kinds, served := d.kinds, d.served
		d.kinds, d.served = 0, make(chan struct{})
		d.mu.Unlock()
		if m, err := s.cgroups(ctx); err == nil {
			s.disk.refresh(ctx, s.targets(m, s.runningPods(m), kinds), func(k kind) time.Duration {
				if k&anyVolume != 0 {
					return s.options.VolumePeriod
				}
				return containerPeriod
			})
		}
		close(served)
	}
}
