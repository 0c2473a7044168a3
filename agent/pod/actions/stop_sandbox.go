package actions

import (
	"context"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
)

// StopSandbox stops a sandbox and tears down its network.
type StopSandbox struct {
	Runtime Runtime
	Policy  NetworkPolicy
	Events  Events
}

func (a *StopSandbox) Run(_ context.Context, r Request) (Update, error) {
	// The plan's context would not do: the sandbox is stopped even if that ends.
	if a.Policy != nil && !r.Pod.Spec.HostNetwork {
		a.Policy.Close(r.AgentCtx, r.Pod.UID, r.ID)
	}
	call, cancel := r.uninterruptible(a.Runtime.CallTimeout)
	defer cancel()
	if _, err := a.Runtime.StopPodSandbox(call, &rt.StopPodSandboxRequest{PodSandboxId: r.ID}); cri.IgnoreNotFound(err) != nil {
		a.Events.Warning(r.Pod, "", "FailedKillPod", "error killing pod: stop its sandbox: %s", cri.ErrorMessage(err))
		return nil, err
	}
	return r.editLocal(func(l *plan.LocalState) { l.SandboxStopped = true }), nil
}
