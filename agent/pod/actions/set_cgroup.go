package actions

import (
	"context"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
	"keelson/internal/writes"
)

// SetCgroup creates the pod's cgroup, or changes its limits.
type SetCgroup struct {
	Cgroups interface {
		Ensure(*v1.Pod) error
		MemoryUsage(*v1.Pod) (int64, error)
	}
	Events Events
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
	err := a.Cgroups.Ensure(target)
	writes.Report(ctx, CgroupWrite(r.Pod), err)
	if err != nil {
		a.Events.Warning(r.Pod, "", "FailedToCreatePodContainer", "unable to ensure pod container exists: %v", err)
		return nil, err
	}
	return func(m *plan.Memory) { m.Cgroup = target }, nil
}

// CgroupWrite names a pod's cgroup in the list of failing writes.
func CgroupWrite(pod *v1.Pod) writes.Write {
	return writes.Write{Target: writes.Kernel, Kind: "pod cgroup", Object: podspec.Name(pod).String(), Pod: pod.UID}
}

// memoryLimit returns the limit of a pod's cgroup, or 0 if it has none.
func memoryLimit(pod *v1.Pod) int64 {
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Ephemeral && c.Resources.Limits.Memory().IsZero() {
			return 0
		}
	}
	limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	return limits.Memory().Value()
}
