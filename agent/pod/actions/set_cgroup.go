package actions

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/internal/writes"
)

// SetCgroup creates the pod's cgroup, or changes its limits and tells the runtime.
type SetCgroup struct {
	Cgroups interface {
		Ensure(*v1.Pod) error
		MemoryUsage(*v1.Pod) (int64, error)
	}
	Runtime  Runtime
	NodeSpec func() spec.Node
	Events   Events
}

func (a *SetCgroup) Run(ctx context.Context, r Request) (Update, error) {
	before, target := r.State.Cgroup, r.State.CgroupTarget()
	if limit := memoryLimit(target); before != nil && shrinks(memoryLimit(before), limit) {
		usage, err := a.Cgroups.MemoryUsage(target)
		if err != nil {
			return nil, err
		}
		if usage >= limit {
			return nil, belowUsage("pod", limit, usage)
		}
	}
	// The runtime may refuse a resize. It cannot keep a restarted agent from taking over the cgroup.
	if err := a.tellRuntime(ctx, r, target); err != nil && before != nil {
		return nil, err
	}
	err := a.Cgroups.Ensure(target)
	writes.Report(ctx, CgroupWrite(r.Pod), err)
	if err != nil {
		a.Events.Warning(r.Pod, "", "FailedToCreatePodContainer", "unable to ensure pod container exists: %v", err)
		if before != nil {
			_ = a.tellRuntime(ctx, r, before) // the retry tells it again
		}
		return nil, err
	}
	return func(m *plan.Memory) { m.Cgroup, m.AdoptedPodLevel = target, nil }, nil
}

// tellRuntime passes on the new size of a pod that has a sandbox, for runtimes with virtual machines and for NRI plugins.
func (a *SetCgroup) tellRuntime(ctx context.Context, r Request, pod *v1.Pod) error {
	sandbox := r.State.Sandbox()
	if sandbox == nil || !r.State.Resizing() {
		return nil
	}
	_, err := a.Runtime.UpdatePodSandboxResources(ctx, spec.ResizedSandbox(a.NodeSpec(), pod, sandbox.ID))
	// containerd 2.2 says so only in the message.
	if err == nil || status.Code(err) == codes.Unimplemented || strings.Contains(cri.ErrorMessage(err), "not implemented") {
		return nil
	}
	return fmt.Errorf("resize the sandbox: %s", cri.ErrorMessage(err))
}

// CgroupWrite names a pod's cgroup in the list of failing writes.
func CgroupWrite(pod *v1.Pod) writes.Write {
	return writes.Write{Target: writes.Kernel, Kind: "pod cgroup", Object: podspec.Name(pod).String(), Pod: pod.UID}
}

// memoryLimit returns the limit of a pod's cgroup, or 0 if it has none.
func memoryLimit(pod *v1.Pod) int64 { return podspec.Limit(pod, v1.ResourceMemory).Value() }
