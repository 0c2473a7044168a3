package pod

import (
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
)

// news is a set of things that have changed. It says where to look, not what is there.
type news int

const (
	runtimeChanged news = 1 << iota
	objectsChanged
	nodeChanged
	diskWanted
	filesMissing
)

// An inbox holds what has reached a worker since it last looked.
type inbox struct {
	news    news
	results []result
	// restarts are by container name.
	restarts map[string]plan.RestartRequest
	// stored is the API's pod, or the mirror of a static one.
	stored *v1.Pod
	gone   bool
}

// update gives the worker its pod's newest spec, and the API's copy.
func (w *worker) update(pod, stored *v1.Pod) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// A static pod's spec never changes: an edit makes another pod.
	if !w.inbox.gone && stored != w.inbox.stored {
		w.ledger.update(w.withSource(pod))
		w.inbox.stored = stored
		w.wake.Send()
	}
}

// markGone tells the worker that its pod's source no longer has it.
func (w *worker) markGone() {
	w.ledger.leave(w.uid)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.inbox.gone, w.inbox.stored = true, nil
	w.replaceView(*w.snapshot.Load())
	w.wake.Send()
}

func (w *worker) notify(what news) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.inbox.news |= what
	w.wake.Send()
}

func (w *worker) take() inbox {
	w.mu.Lock()
	defer w.mu.Unlock()
	in := w.inbox
	w.inbox.news, w.inbox.results, w.inbox.restarts = 0, nil, nil
	return in
}
