package pod

import (
	"context"
	"errors"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// An Eviction is an order from another part of the agent to end a pod.
type Eviction struct {
	Reason, Message string
	// Disruption is the message of a DisruptionTarget condition, or "" for none.
	Disruption string
	// Grace shortens the pod's own grace period. Zero kills it at once, with no hook.
	Grace time.Duration
	// Annotations go on the event.
	Annotations map[string]string
	// Kill, if set, ends the pod's containers without the runtime, which may hang.
	Kill func(pod *v1.Pod, containerIDs []string)
}

// Evict fails a pod, and waits until it has given back its cgroup and volumes.
func (p *Pool) Evict(ctx context.Context, uid types.UID, e Eviction) error {
	w := p.worker(uid)
	if w == nil {
		return nil
	}
	p.ledger.evict(uid, &plan.Eviction{Reason: e.Reason, Message: e.Message, Disruption: e.Disruption, Grace: &e.Grace, Annotations: e.Annotations})
	// Only now, or the worker would take the deaths for crashes.
	if v := w.snapshot.Load(); e.Kill != nil {
		var ids []string
		for _, run := range v.runtime.Containers {
			ids = append(ids, run.ID)
		}
		e.Kill(v.pod, ids)
	}
	return w.await(ctx, func(v *snapshot) bool { return v.released })
}

// RemoveDead removes the containers of the pods that have ended, with their logs.
func (p *Pool) RemoveDead(ctx context.Context) error {
	// Only its containers say that a static pod has run, or one whose end the API has not heard of.
	ended := slices.DeleteFunc(p.allWorkers(), func(w *worker) bool { return w.static || !w.snapshot.Load().released || w.publisher.Busy() })
	for _, w := range ended {
		w.notify(diskWanted)
	}
	for _, w := range ended {
		if err := w.await(ctx, func(v *snapshot) bool { return len(v.runtime.Containers) == 0 }); err != nil {
			return err
		}
	}
	return nil
}

// RemoveEnded removes those of a live pod's ended runs that the API's status can stand for, with their logs.
func (p *Pool) RemoveEnded(ctx context.Context, uid types.UID) error {
	w := p.worker(uid)
	if w == nil || w.static {
		return nil
	}
	w.mu.Lock()
	stored, v := w.inbox.stored, w.snapshot.Load()
	w.mu.Unlock()
	if stored == nil || podspec.IsTerminal(v.pod.Status.Phase) {
		return nil
	}
	// Neither an ended run nor the API's word on it changes, so this need not wait for the worker's turn.
	s := plan.State{Now: time.Now(), Pod: v.pod, Last: v.pod.Status, Runtime: v.runtime}
	var failed error
	for _, run := range s.Removable(&stored.Status) {
		failed = errors.Join(failed, w.removeRun(ctx, job{pod: v.pod}, run))
		w.notify(runtimeChanged)
	}
	return failed
}

// Refuse has every new pod rejected, until it is called with no reason.
func (p *Pool) Refuse(reason, message string) { p.ledger.refuse(reason, message) }

// Refresh has a pod's volumes brought up to date, and a failed mount or assignment tried again, now.
func (p *Pool) Refresh(uid types.UID) {
	if w := p.worker(uid); w != nil {
		w.notify(objectsChanged)
	}
}

// RestartContainers replaces the runs of the named containers that have begun by now, as after a
// failed liveness probe. It leaves alone those that their restart policy may not start again.
func (p *Pool) RestartContainers(uid types.UID, names []string, message string) {
	w := p.worker(uid)
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.inbox.restarts == nil {
		w.inbox.restarts = map[string]plan.RestartRequest{}
	}
	for _, name := range names {
		w.inbox.restarts[name] = plan.RestartRequest{Before: time.Now(), Cause: message}
	}
	w.wake.Send()
}

// Flush waits until the API has every pod's latest status.
func (p *Pool) Flush(ctx context.Context) error {
	for _, w := range p.allWorkers() {
		if err := w.publisher.Flush(ctx); err != nil {
			return err
		}
	}
	return nil
}
