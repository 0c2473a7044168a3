package actions

import (
	"context"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
	"keelson/network/pod/dns"
)

// SandboxConfig gathers the inputs of a PodSandboxConfig, which the CRI wants
// with each pull and each new container as well as with the sandbox itself.
type SandboxConfig struct {
	NodeSpec func() spec.Node
	// DNS lacks the node's addresses.
	DNS            dns.Settings
	Node           Node
	Cluster        Cluster
	Cgroups        Cgroups
	Volumes        Volumes
	UserNamespaces UserNamespaces
}

// resolve returns the pod with what the node decides for its sandbox.
func (s *SandboxConfig) resolve(ctx context.Context, r Request, attempt uint32) (spec.Pod, []dns.Warning, error) {
	pod := spec.Pod{Pod: r.Pod, Attempt: attempt, CgroupParent: s.Cgroups.Parent(r.Pod), VolumeGroups: s.Volumes.SupplementalGroups(r.Pod)}
	var err error
	if pod.Handler, err = s.runtimeHandler(ctx, r); err != nil {
		return spec.Pod{}, nil, err
	}
	if pod.Hostname, err = dns.KernelHostname(r.Pod, s.DNS.ClusterDomain); err != nil {
		return spec.Pod{}, nil, err
	}
	handler := &rt.RuntimeHandler{Name: pod.Handler}
	for _, known := range s.Node.RuntimeHandlers() {
		if known.GetName() == pod.Handler {
			handler = known
		}
	}
	if pod.UserNamespace, err = s.UserNamespaces.Get(r.Pod, handler); err != nil {
		return spec.Pod{}, nil, err
	}
	settings := s.DNS
	settings.NodeIPs = s.Node.IPs()
	var warnings []dns.Warning
	pod.DNS, warnings, err = dns.Config(settings, r.Pod)
	return pod, warnings, err
}

// runtimeHandler returns the handler of the pod's RuntimeClass, or "" for the default.
func (s *SandboxConfig) runtimeHandler(ctx context.Context, r Request) (string, error) {
	switch class, sandbox := r.Pod.Spec.RuntimeClassName, r.State.Sandbox(); {
	case class == nil || *class == "":
		return "", nil
	case sandbox != nil:
		return sandbox.Handler, nil
	default:
		return s.Cluster.RuntimeHandler(ctx, *class)
	}
}
