package actions

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// AllocateDevices gives the pod its devices, exclusive CPUs and pinned memory, and prepares its resource claims.
type AllocateDevices struct {
	Resources interface {
		Needs(*v1.Pod) bool
		Assign(context.Context, *v1.Pod) error
	}
	Claims interface {
		Prepare(ctx context.Context, pod *v1.Pod, live bool) error
	}
	Events Events
	// Reject fails a pod whose request the node can never meet.
	Reject func(uid types.UID, reason, message string)
}

type refusal interface {
	error
	Refusal() (reason, message string)
}

func (a *AllocateDevices) Run(ctx context.Context, r Request) (Update, error) {
	if a.Resources.Needs(r.Pod) {
		err := a.Resources.Assign(ctx, r.Pod)
		if refused, ok := errors.AsType[refusal](err); ok {
			reason, message := refused.Refusal()
			a.Reject(r.Pod.UID, reason, message)
			return nil, nil
		} else if err != nil {
			return nil, err
		}
	}
	if podspec.HasClaims(r.Pod) {
		if a.Claims == nil {
			return nil, errors.New("resource claims cannot be read without an API server")
		}
		if err := a.Claims.Prepare(ctx, r.Pod, r.State.Sandbox() != nil); err != nil {
			if ctx.Err() == nil {
				a.Events.Warning(r.Pod, "", "FailedPrepareDynamicResources", "Failed to prepare dynamic resources: %v", err)
			}
			return nil, err
		}
	}
	return func(m *plan.Memory) { m.DevicesAllocated = true }, nil
}
