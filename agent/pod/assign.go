package pod

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
)

// Resources shares out devices, exclusive CPUs and pinned memory.
type Resources interface {
	// Needs reports, without I/O, whether Assign must be called for a pod.
	Needs(pod *v1.Pod) bool
	// Assign may be repeated. An error that is a refusal ends the pod; any other is retried.
	Assign(ctx context.Context, pod *v1.Pod) error
	// Apply completes the configuration of any container, and Adjust that of a resize.
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	Adjust(pod *v1.Pod, c *v1.Container, r *rt.LinuxContainerResources)
	// Started is told of a container that has been created and is about to start.
	Started(ctx context.Context, pod *v1.Pod, c *v1.Container, id string)
	Free(uid types.UID)
	Pods() []types.UID
}

// Claims prepares the ResourceClaims of pods.
type Claims interface {
	// Prepare is told whether the pod has a sandbox, and so has seen no reboot since it was last prepared.
	Prepare(ctx context.Context, pod *v1.Pod, live bool) error
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	Unprepare(ctx context.Context, uid types.UID) error
	Pods() []types.UID
}

type refusal interface {
	error
	Refusal() (reason, message string)
}

func (m *Dependencies) needsResources(pod *v1.Pod) bool {
	return m.Resources != nil && m.Resources.Needs(pod)
}

func hasClaims(pod *v1.Pod) bool { return len(pod.Spec.ResourceClaims) > 0 }

func (w *worker) assign(j job) effect {
	return func(ctx context.Context) (func(), error) {
		if w.needsResources(j.pod) {
			err := w.Resources.Assign(ctx, j.pod)
			if refused, ok := errors.AsType[refusal](err); ok {
				reason, message := refused.Refusal()
				w.ledger.evict(w.uid, &plan.Eviction{Reason: reason, Message: rejectedPrefix + message, Rejected: true})
				return nil, nil
			} else if err != nil {
				return nil, err
			}
		}
		if hasClaims(j.pod) {
			if w.Claims == nil {
				return nil, errors.New("resource claims cannot be read without an API server")
			}
			if err := w.Claims.Prepare(ctx, j.pod, j.sandbox != nil); err != nil {
				if ctx.Err() == nil {
					w.warn(j.pod, "", "FailedPrepareDynamicResources", "Failed to prepare dynamic resources: %v", err)
				}
				return nil, err
			}
		}
		return func() { w.state.DevicesAllocated = true }, nil
	}
}

// equip adds to a container's configuration what was assigned to it.
func (m *Dependencies) equip(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error {
	if m.Resources != nil {
		if err := m.Resources.Apply(ctx, pod, c, config); err != nil {
			return err
		}
	}
	if m.Claims != nil && hasClaims(pod) {
		return m.Claims.Apply(ctx, pod, c, config)
	}
	return nil
}

// assignees returns the pods that hold devices, CPUs or claims.
func (m *Dependencies) assignees() (uids []types.UID) {
	if m.Resources != nil {
		uids = m.Resources.Pods()
	}
	if m.Claims != nil {
		uids = append(uids, m.Claims.Pods()...)
	}
	return uids
}
