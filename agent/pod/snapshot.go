package pod

import (
	"context"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
)

// A snapshot is the state of a pod after a sync. It never changes, so other goroutines read it without waiting for the worker.
type snapshot struct {
	pod                      *v1.Pod
	runtime                  cri.Pod
	sandboxID                string
	admitted, released, gone bool
	// synced is false in the snapshot that precedes the first sync.
	synced bool
	// superseded is closed when there is a newer snapshot.
	superseded chan struct{}

	// Only Diagnostics needs the rest. attempts holds those that have ended, and then the running ones.
	admittedAt  time.Time
	terminating bool
	attempts    []*attempt
	failures    []plan.Failure
	containers  map[string]ContainerDiagnostics
}

func (w *worker) takeSnapshot(pod *v1.Pod) {
	s := &w.state
	next := snapshot{
		pod: pod, runtime: s.Runtime, admitted: s.Admitted, released: s.Released, synced: true,
		admittedAt: w.admittedAt, terminating: s.Termination() != nil, containers: containerDiagnostics(s),
		attempts: slices.AppendSeq(slices.Clip(w.dispatcher.history), maps.Values(w.dispatcher.running)),
		failures: slices.Collect(maps.Values(s.Failures)),
	}
	if s.Purged {
		next.runtime = cri.Pod{}
	}
	if sandbox := s.Sandbox(); sandbox != nil {
		next.sandboxID = sandbox.ID
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setSnapshot(next)
}

// setSnapshot needs the worker's lock.
func (w *worker) setSnapshot(next snapshot) {
	next.gone, next.superseded = w.updates.gone, make(chan struct{})
	if last := w.snapshot.Swap(&next); last != nil {
		close(last.superseded)
	}
	if w.deps.Observer != nil {
		w.deps.Observer(w.uid, next.observed())
	}
}

// goneAndStopped reports whether no source has the pod, and none of its containers runs.
func (v *snapshot) goneAndStopped() bool {
	return v.gone && !slices.ContainsFunc(v.runtime.Containers, (*cri.Container).Alive)
}

// await waits for a snapshot that passes a test.
func (w *worker) await(ctx context.Context, test func(*snapshot) bool) error {
	for v := w.snapshot.Load(); !test(v); v = w.snapshot.Load() {
		select {
		case <-v.superseded:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
