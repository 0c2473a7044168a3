package pod

import (
	"context"
	"errors"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/allocation"
	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// An Eviction is a request from another part of the agent to terminate a pod.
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

// Evict fails a pod, and waits until its cgroup and volumes are released.
func (p *Pool) Evict(ctx context.Context, uid types.UID, e Eviction) error {
	w := p.worker(uid)
	if w == nil {
		return nil
	}
	w.allocator.Evict(uid, &plan.Eviction{Reason: e.Reason, Message: e.Message, Disruption: e.Disruption, Grace: &e.Grace, Annotations: e.Annotations})
	// The kill must follow the eviction, or the worker would restart the containers.
	if v := w.snapshot.Load(); e.Kill != nil {
		var ids []string
		for _, instance := range v.runtime.Containers {
			ids = append(ids, instance.ID)
		}
		e.Kill(v.pod, ids)
	}
	return w.await(ctx, func(v *snapshot) bool { return v.released })
}

// RemoveTerminatedContainers removes the containers of terminated pods, with their logs, to reclaim disk space.
func (p *Pool) RemoveTerminatedContainers(ctx context.Context) error {
	// The containers are the only record of a static pod's exit, or of a final status that the API server lacks.
	ended := slices.DeleteFunc(p.allWorkers(), func(w *worker) bool { return w.static || !w.snapshot.Load().released || w.publisher.Busy() })
	for _, w := range ended {
		w.notify(reclaimDisk)
	}
	for _, w := range ended {
		if err := w.await(ctx, func(v *snapshot) bool { return len(v.runtime.Containers) == 0 }); err != nil {
			return err
		}
	}
	return nil
}

// RemoveExitedContainers removes those exited instances of a live pod that its stored status describes, with their logs.
func (p *Pool) RemoveExitedContainers(ctx context.Context, uid types.UID) error {
	w := p.worker(uid)
	if w == nil || w.static {
		return nil
	}
	w.mu.Lock()
	stored, v := w.updates.stored, w.snapshot.Load()
	w.mu.Unlock()
	if stored == nil || podspec.IsTerminal(v.pod.Status.Phase) {
		return nil
	}
	// This is the one action that runs outside the worker's plan. An exited instance and its stored status do not
	// change, so it cannot race with the worker.
	s := plan.State{Now: time.Now(), Pod: v.pod, Last: v.pod.Status, Runtime: v.runtime}
	var failed error
	for _, instance := range s.Removable(&stored.Status) {
		action := plan.Action{Kind: plan.RemoveContainer, Container: instance.Name, ID: instance.ID}
		_, err := p.actions[action.Kind].Run(ctx, actions.Request{Action: action, Pod: v.pod, State: &s, Dir: w.dir, Log: w.log, AgentCtx: ctx})
		failed = errors.Join(failed, err)
		w.notify(runtimeChanged)
	}
	return failed
}

// RejectNewPods rejects every new pod, until it is called with an empty reason. It may be called before Run.
func (p *Pool) RejectNewPods(reason, message string) {
	if reason == "" {
		p.rejectAll.Store(nil)
	} else {
		p.rejectAll.Store(allocation.Rejection(reason, message))
	}
}

// Refresh updates a pod's volumes now, and ends the back-off of a failed mount, device allocation or start.
func (p *Pool) Refresh(uid types.UID) { p.notify(uid, objectsChanged) }

// RestartContainers restarts the current instances of the named containers, as after a failed liveness probe. It
// skips a container whose restart policy is Never.
func (p *Pool) RestartContainers(uid types.UID, names []string, message string) {
	if w := p.worker(uid); w != nil {
		w.send(func(u *updates) {
			for _, name := range names {
				u.restarts[name] = plan.RestartRequest{Before: time.Now(), Cause: message}
			}
		})
	}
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
