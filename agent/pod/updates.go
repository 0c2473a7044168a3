package pod

import (
	"maps"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// changes is a set of things to read again. It never carries their new values.
type changes int

const (
	runtimeChanged changes = 1 << iota
	objectsChanged
	nodeChanged
	reclaimDisk
	filesMissing
)

// updates holds what other goroutines have passed to a worker since its last sync.
type updates struct {
	changes changes
	results []result
	// restarts are by container name.
	restarts map[string]plan.RestartRequest
	// stored is the API server's pod, or the mirror pod of a static one. It and gone last across syncs.
	stored *v1.Pod
	gone   bool
}

// update gives the worker its pod's newest spec, and the API server's copy.
func (w *worker) update(pod, stored *v1.Pod) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// A static pod's spec never changes: an edit of the manifest makes a pod with another UID.
	if !w.updates.gone && stored != w.updates.stored {
		w.allocator.Update(w.withSource(pod))
		w.updates.stored = stored
		w.wake.Send()
	}
}

// withSource returns a pod as the node runs it. One from the API server is annotated with its source, whatever its
// own annotations claim, and with the time at which the node first saw it.
func (w *worker) withSource(pod *v1.Pod) *v1.Pod {
	pod = w.deps.Admission.WithoutIgnoredFields(pod)
	if w.static {
		return pod
	}
	marked := *pod
	marked.Annotations = make(map[string]string, len(pod.Annotations)+2)
	maps.Copy(marked.Annotations, pod.Annotations)
	marked.Annotations[podspec.SourceAnnotation] = podspec.SourceAPI
	marked.Annotations[podspec.SeenAnnotation] = w.firstSeen.Format("2006-01-02T15:04:05.000000000Z07:00")
	return &marked
}

// markGone tells the worker that its pod's source no longer has it.
func (w *worker) markGone() {
	w.allocator.MarkTerminating(w.uid)
	w.send(func(u *updates) {
		u.gone, u.stored = true, nil
		w.setSnapshot(*w.snapshot.Load())
	})
}

func (w *worker) notify(what changes) { w.send(func(u *updates) { u.changes |= what }) }

func (w *worker) deliver(r result) { w.send(func(u *updates) { u.results = append(u.results, r) }) }

// send edits the updates under the worker's lock, and wakes the worker.
func (w *worker) send(edit func(*updates)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	edit(&w.updates)
	w.wake.Send()
}

func (w *worker) takeUpdates() updates {
	w.mu.Lock()
	defer w.mu.Unlock()
	in := w.updates
	w.updates = updates{stored: in.stored, gone: in.gone, restarts: map[string]plan.RestartRequest{}}
	return in
}

// applyUpdates records the results of actions and the changes in the worker's memory.
func (w *worker) applyUpdates(in updates) {
	s := &w.state
	for _, r := range in.results {
		w.dispatcher.finish(s, r)
		w.stale = w.stale || changesRuntime(r.action.Kind)
	}
	maps.Copy(s.RestartRequests, in.restarts)
	w.stale = w.stale || in.changes&runtimeChanged != 0
	w.checkFiles = w.checkFiles || in.changes&(filesMissing|objectsChanged) != 0
	s.ReclaimDisk = s.ReclaimDisk || in.changes&reclaimDisk != 0
	if in.changes&objectsChanged != 0 {
		s.VolumeChanges++
		retryNow(s, plan.Mount, plan.AllocateDevices, plan.Start, plan.Release)
	}
	if in.changes&nodeChanged != 0 {
		retryNow(s, plan.RunSandbox, plan.Start)
	}
}
