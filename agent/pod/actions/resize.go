package actions

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri/spec"
)

// Resize updates the resources of a running container in place.
type Resize struct {
	Runtime         Runtime
	NodeSpec        func() spec.Node
	AdjustResources func(*v1.Pod, *v1.Container, *rt.LinuxContainerResources)
}

func (a *Resize) Run(ctx context.Context, r Request) (Update, error) {
	c := r.container()
	before, after := r.State.Actuated(c, r.instance()), r.State.Allocated(c)
	// A limit below what is in use would have the kernel kill the container.
	limit := after.Limits.Memory().Value()
	lower := shrinks(before.Limits.Memory().Value(), limit)
	if lower || limit > 0 && r.State.Local[r.ID].ResourcesUncertain {
		stats, err := a.Runtime.ContainerStats(ctx, &rt.ContainerStatsRequest{ContainerId: r.ID})
		if err != nil {
			return nil, err
		}
		// A container that already has the limit may have reached it.
		if usage := int64(stats.GetStats().GetMemory().GetUsageBytes().GetValue()); usage > limit || lower && usage == limit {
			return nil, belowUsage(fmt.Sprintf("container %q", c.Name), limit, usage)
		}
	}
	resources := spec.ResizedResources(a.NodeSpec(), r.Pod, c)
	a.AdjustResources(r.Pod, c, resources)
	if _, err := a.Runtime.UpdateContainerResources(ctx, &rt.UpdateContainerResourcesRequest{ContainerId: r.ID, Linux: resources}); err != nil {
		// The runtime may have applied some of the values before it failed.
		return r.editLocal(func(l *plan.LocalState) { l.ResourcesUncertain = true }), err
	}
	return r.editLocal(func(l *plan.LocalState) { l.Resources, l.ResourcesUncertain = after, false }), nil
}

// shrinks compares two limits, of which 0 means none.
func shrinks(before, after int64) bool { return after > 0 && (before == 0 || after < before) }

func belowUsage(whose string, limit, usage int64) error {
	return fmt.Errorf("cannot decrease memory limits: attempting to set %s memory limit (%d) below current usage (%d)", whose, limit, usage)
}
