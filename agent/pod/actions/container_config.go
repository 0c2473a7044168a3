package actions

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/poddir"
	"keelson/cri"
	"keelson/cri/spec"
)

// ContainerConfig builds the CRI request for a new instance, and creates the files that the instance mounts.
type ContainerConfig struct {
	Sandbox    *SandboxConfig
	Cluster    Cluster
	Objects    Objects
	Volumes    Volumes
	Resources  Resources
	Claims     Claims
	PodLogsDir string
}

// createRequest completes instance, and returns the request that creates it.
func (b *ContainerConfig) createRequest(ctx context.Context, r Request, instance *spec.Instance) (*rt.CreateContainerRequest, error) {
	node, sandbox, c := b.Sandbox.NodeSpec(), r.State.Sandbox(), instance.Container
	pod, _, err := b.Sandbox.resolve(ctx, r, sandbox.Attempt)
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

	request := &rt.CreateContainerRequest{PodSandboxId: sandbox.ID}
	if request.SandboxConfig, err = spec.Sandbox(node, pod); err != nil {
		return nil, err
	}
	if request.Config, err = spec.Container(node, pod, *instance); err != nil {
		return nil, err
	}
	if b.Resources != nil {
		err = b.Resources.Apply(ctx, r.Pod, c, request.Config)
	}
	if err == nil && b.Claims != nil && len(r.Pod.Spec.ResourceClaims) > 0 {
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
	services, err := b.Cluster.Services(ctx, !r.Static)
	if err != nil {
		return err
	}
	if instance.Env, err = spec.Environment(ctx, b.Sandbox.NodeSpec(), r.Pod, c, services, b.Objects); err != nil {
		return err
	}
	if instance.Mounts, instance.Devices, err = b.Volumes.Mounts(ctx, r.Pod, c, spec.EnvMap(instance.Env)); err != nil {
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
