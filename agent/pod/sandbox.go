package pod

import (
	"context"
	"errors"
	"fmt"
	"os"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/spec"
	"keelson/network/pod/dns"
)

func (w *worker) runSandbox(j job) effect {
	if _, retry := w.state.FailureOf(j.Action); j.Attempt > 0 && !retry {
		w.tell(j.pod, "", "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.")
	}
	return func(ctx context.Context) (func(), error) {
		if err := w.Node.NetworkError(); err != nil && !j.pod.Spec.HostNetwork {
			w.warn(j.pod, "", "NetworkNotReady", "network is not ready: %v", err)
			return nil, fmt.Errorf("network is not ready: %w", err)
		}
		if w.Cgroups.Lost(j.pod) {
			return func() { w.state.Cgroup = nil }, errors.New("the pod's cgroup has been removed")
		}
		err := w.createSandbox(ctx, j)
		w.Metrics.sandboxTried(j.pod, err)
		// A reserved name means that an earlier call is still at work. Its sandbox will be found.
		if err != nil && ctx.Err() == nil && !cri.NameReserved(err) {
			w.warn(j.pod, "", "FailedCreatePodSandBox", "Failed to create pod sandbox: %v", err)
		}
		return nil, err
	}
}

func (w *worker) createSandbox(ctx context.Context, j job) error {
	described, warnings, err := w.describe(ctx, j, j.Attempt)
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		w.warn(j.pod, "", warning.Reason, "%s", warning.Message)
	}
	config, err := spec.Sandbox(w.specNode(), described)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(config.GetLogDirectory(), 0o755); err != nil {
		return err
	}
	// Setting up a network takes longer than other calls.
	call, cancel := j.committed(2 * w.CallTimeout)
	defer cancel()
	_, err = w.Runtime.RunPodSandbox(call, &rt.RunPodSandboxRequest{Config: config, RuntimeHandler: described.Handler})
	return err
}

// describe gathers what the node decides for a pod's sandbox.
func (w *worker) describe(ctx context.Context, j job, attempt uint32) (spec.Pod, []dns.Warning, error) {
	described := spec.Pod{Pod: j.pod, Attempt: attempt, CgroupParent: w.Cgroups.Parent(j.pod), VolumeGroups: w.Volumes.SupplementalGroups(j.pod)}
	var err error
	if described.Handler, err = w.handler(ctx, j); err != nil {
		return spec.Pod{}, nil, err
	}
	if described.Hostname, err = dns.KernelHostname(j.pod, w.DNS.ClusterDomain); err != nil {
		return spec.Pod{}, nil, err
	}
	handler := &rt.RuntimeHandler{Name: described.Handler}
	for _, known := range w.Node.RuntimeHandlers() {
		if known.GetName() == described.Handler {
			handler = known
		}
	}
	if described.UserNamespace, err = w.UserNamespaces.Get(j.pod, handler); err != nil {
		return spec.Pod{}, nil, err
	}
	settings := w.DNS
	settings.NodeIPs = w.Node.IPs()
	var warnings []dns.Warning
	described.DNS, warnings, err = dns.Config(settings, j.pod)
	return described, warnings, err
}

// handler returns the runtime handler of the pod's RuntimeClass, or "" for the default.
func (w *worker) handler(ctx context.Context, j job) (string, error) {
	switch class := j.pod.Spec.RuntimeClassName; {
	case class == nil || *class == "":
		return "", nil
	case j.sandbox != nil:
		return j.sandbox.Handler, nil
	default:
		return w.Cluster.RuntimeHandler(ctx, *class)
	}
}

func (w *worker) stopSandbox(j job) effect {
	return func(context.Context) (func(), error) {
		call, cancel := j.committed(w.CallTimeout)
		defer cancel()
		if _, err := w.Runtime.StopPodSandbox(call, &rt.StopPodSandboxRequest{PodSandboxId: j.ID}); cri.IgnoreNotFound(err) != nil {
			w.warn(j.pod, "", "FailedKillPod", "error killing pod: stop its sandbox: %s", cri.Message(err))
			return nil, err
		}
		return func() { w.note(j.ID, func(n *plan.LocalState) { n.SandboxStopped = true }) }, nil
	}
}

func (w *worker) removeSandbox(j job) effect {
	return func(ctx context.Context) (func(), error) {
		_, err := w.Runtime.RemovePodSandbox(ctx, &rt.RemovePodSandboxRequest{PodSandboxId: j.ID})
		return nil, cri.IgnoreNotFound(err)
	}
}
