package actions

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/poddir"
	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/network/pod/dns"
)

// SandboxConfig builds the PodSandboxConfig, which the CRI wants
// with each pull and each new container as well as with the sandbox itself.
type SandboxConfig struct {
	NodeSpec func() spec.Node
	// DNS lacks the node's addresses.
	DNS           dns.Settings
	Node          interface{ IPs() []string }
	ClassHandler  func(ctx context.Context, class string) (string, error)
	Cgroups       interface{ Parent(*v1.Pod) string }
	Volumes       interface{ SupplementalGroups(*v1.Pod) []int64 }
	UserNamespace func(*v1.Pod, *rt.RuntimeHandler) (*rt.UserNamespace, error)
}

// build returns the pod with what the node decides for its sandbox, and the sandbox's configuration.
func (s *SandboxConfig) build(ctx context.Context, r Request, attempt uint32) (pod spec.Pod, config *rt.PodSandboxConfig, warnings []dns.Warning, err error) {
	pod = spec.Pod{Pod: r.Pod, Attempt: attempt, CgroupParent: s.Cgroups.Parent(r.Pod), VolumeGroups: s.Volumes.SupplementalGroups(r.Pod)}
	switch class, sandbox := r.Pod.Spec.RuntimeClassName, r.State.Sandbox(); {
	case class == nil || *class == "": // the default handler
	case sandbox != nil:
		pod.Handler = sandbox.Handler
	default:
		if pod.Handler, err = s.ClassHandler(ctx, *class); err != nil {
			return pod, nil, nil, err
		}
	}
	if pod.Hostname, err = dns.KernelHostname(r.Pod, s.DNS.ClusterDomain); err != nil {
		return pod, nil, nil, err
	}
	node, handler := s.NodeSpec(), &rt.RuntimeHandler{Name: pod.Handler}
	for _, known := range node.Handlers {
		if known.GetName() == pod.Handler {
			handler = known
		}
	}
	if pod.UserNamespace, err = s.UserNamespace(r.Pod, handler); err != nil {
		return pod, nil, nil, err
	}
	settings := s.DNS
	settings.NodeIPs = s.Node.IPs()
	if pod.DNS, warnings, err = dns.Config(settings, r.Pod); err != nil {
		return pod, nil, nil, err
	}
	config, err = spec.Sandbox(node, pod)
	return pod, config, warnings, err
}

// ContainerConfig builds the CRI request for a new instance, and creates the files that the instance mounts.
type ContainerConfig struct {
	Sandbox    *SandboxConfig
	Services   func(ctx context.Context, wait bool) ([]*v1.Service, error)
	Objects    spec.Objects
	ReadFile   spec.ReadFile
	Mounts     func(context.Context, *v1.Pod, *v1.Container, map[string]string) ([]*rt.Mount, []*rt.Device, error)
	Resources  configEditor
	Claims     configEditor
	PodLogsDir string
}

type configEditor interface {
	Apply(context.Context, *v1.Pod, *v1.Container, *rt.ContainerConfig) error
}

// createRequest completes instance, and returns the request that creates it.
func (b *ContainerConfig) createRequest(ctx context.Context, r Request, instance *spec.Instance) (*rt.CreateContainerRequest, error) {
	sandbox, c := r.State.Sandbox(), instance.Container
	pod, sandboxConfig, _, err := b.Sandbox.build(ctx, r, sandbox.Attempt)
	if err != nil {
		return nil, err
	}
	if err := b.prepare(ctx, r, instance); err != nil {
		return nil, err
	}
	if instance.TargetID, err = debugTarget(r); err != nil {
		return nil, err
	}
	if c.TerminationMessagePath != "" {
		if instance.TerminationLog, err = r.Dir.NewTerminationLog(c.Name); err != nil {
			return nil, err
		}
	}

	request := &rt.CreateContainerRequest{PodSandboxId: sandbox.ID, SandboxConfig: sandboxConfig}
	if request.Config, err = spec.Container(b.Sandbox.NodeSpec(), pod, *instance); err != nil {
		return nil, err
	}
	err = b.Resources.Apply(ctx, r.Pod, c, request.Config)
	if err == nil && b.Claims != nil && podspec.HasClaims(r.Pod) {
		err = b.Claims.Apply(ctx, r.Pod, c, request.Config)
	}
	return request, err
}

// restoreFiles is for an instance that was created earlier. That may be long ago, and its files may have been removed since.
func (b *ContainerConfig) restoreFiles(ctx context.Context, r Request, existing *cri.Container) error {
	if err := b.prepare(ctx, r, &spec.Instance{Container: r.container()}); err != nil || !r.Dir.OwnsTerminationLog(existing) {
		return err
	}
	return poddir.RestoreTerminationLog(existing.TerminationLog)
}

// prepare gives instance its environment and mounts, and creates its folders and the hosts file.
func (b *ContainerConfig) prepare(ctx context.Context, r Request, instance *spec.Instance) error {
	c := instance.Container
	// A static pod may be the API server, and cannot wait for it.
	services, err := b.Services(ctx, !r.Static)
	if err != nil {
		return err
	}
	if instance.Env, err = spec.Environment(ctx, b.Sandbox.NodeSpec(), r.Pod, c, services, b.Objects, b.ReadFile); err != nil {
		return err
	}
	if instance.Mounts, instance.Devices, err = b.Mounts(ctx, r.Pod, c, spec.EnvMap(instance.Env)); err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(r.Dir.Path("containers", c.Name), 0o750), os.MkdirAll(filepath.Dir(b.logPath(r)), 0o755)); err != nil {
		return err
	}
	instance.HostsFile, err = r.Dir.WriteHosts(r.Pod, b.Sandbox.DNS.ClusterDomain)
	return err
}

func (b *ContainerConfig) logPath(r Request) string {
	return filepath.Join(spec.PodLogDir(b.PodLogsDir, r.Pod.Namespace, r.Pod.Name, r.Pod.UID), spec.LogPath(r.Container, r.Attempt))
}

// debugTarget returns the container whose processes an ephemeral container asks to see, or "".
func debugTarget(r Request) (string, error) {
	for _, c := range r.Pod.Spec.EphemeralContainers {
		if c.Name != r.Container || c.TargetContainerName == "" {
			continue
		}
		for _, instance := range r.State.Runtime.Containers {
			if instance.Name == c.TargetContainerName {
				return instance.ID, nil
			}
		}
		return "", fmt.Errorf("target container %s has not been started", c.TargetContainerName)
	}
	return "", nil
}
