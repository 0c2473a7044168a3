package pod

import (
	"context"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
)

// A snapshot is a worker's latest picture of its pod, for other goroutines. It never changes.
type snapshot struct {
	pod                      *v1.Pod
	runtime                  cri.Pod
	sandboxID                string
	admitted, released, gone bool
	trail
	// outdated is closed when there is a newer view.
	outdated chan struct{}
}

// show publishes the state of this turn.
func (w *worker) show(pod *v1.Pod) {
	s := &w.state
	shown := snapshot{pod: pod, runtime: s.Runtime, admitted: s.Admitted, released: s.Released, trail: w.trail()}
	if s.Purged {
		shown.runtime = cri.Pod{}
	}
	if sandbox := s.Sandbox(); sandbox != nil {
		shown.sandboxID = sandbox.ID
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.replaceView(shown)
}

// replaceView needs the worker's lock.
func (w *worker) replaceView(next snapshot) {
	next.gone, next.outdated = w.inbox.gone, make(chan struct{})
	if last := w.snapshot.Swap(&next); last != nil {
		close(last.outdated)
	}
}

// await waits for a view that passes a test.
func (w *worker) await(ctx context.Context, test func(*snapshot) bool) error {
	for v := w.snapshot.Load(); !test(v); v = w.snapshot.Load() {
		select {
		case <-v.outdated:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
