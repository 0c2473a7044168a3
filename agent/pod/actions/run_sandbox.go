package actions

import (
	"context"
	"errors"
	"fmt"
	"os"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
)

// RunSandbox creates the pod's sandbox, and with it the pod's network.
type RunSandbox struct {
	Runtime Runtime
	Sandbox *SandboxConfig
	Node    interface{ NetworkError() error }
	Cgroups interface{ Lost(*v1.Pod) bool }
	Policy  NetworkPolicy
	Events  Events
	Metrics *Metrics
}

func (a *RunSandbox) Run(ctx context.Context, r Request) (Update, error) {
	if r.Attempt > 0 && !r.isRetry() {
		a.Events.Normal(r.Pod, "", "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.")
	}
	if err := a.Node.NetworkError(); err != nil && !r.Pod.Spec.HostNetwork {
		a.Events.Warning(r.Pod, "", "NetworkNotReady", "network is not ready: %v", err)
		return nil, fmt.Errorf("network is not ready: %w", err)
	}
	if err := r.policyStep(ctx, a.Policy, func(ctx context.Context) error { return a.Policy.AwaitRules(ctx, r.Pod.UID) }); err != nil {
		return nil, err
	}
	if a.Cgroups.Lost(r.Pod) {
		return func(m *plan.Memory) { m.Cgroup = nil }, errors.New("the pod's cgroup has been removed")
	}
	err := a.create(ctx, r)
	a.Metrics.sandboxTried(r.Pod, err)
	// A reserved name means that an earlier call is still running. The runtime will list its sandbox.
	if err != nil && ctx.Err() == nil && !cri.IsNameReserved(err) {
		a.Events.Warning(r.Pod, "", "FailedCreatePodSandBox", "Failed to create pod sandbox: %v", err)
	}
	return nil, err
}

func (a *RunSandbox) create(ctx context.Context, r Request) error {
	pod, config, warnings, err := a.Sandbox.build(ctx, r, r.Attempt)
	for _, warning := range warnings {
		a.Events.Warning(r.Pod, "", warning.Reason, "%s", warning.Message)
	}
	if err != nil {
		return err
	}
	if err := os.MkdirAll(config.GetLogDirectory(), 0o755); err != nil {
		return err
	}
	// Setting up a network takes longer than other calls.
	call, cancel := r.uninterruptible(2 * a.Runtime.CallTimeout)
	defer cancel()
	_, err = a.Runtime.RunPodSandbox(call, &rt.RunPodSandboxRequest{Config: config, RuntimeHandler: pod.Handler})
	return err
}
