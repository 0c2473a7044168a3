package pod

import (
	"context"
	"fmt"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

func (w *worker) resize(j job) effect {
	c, _ := podspec.Container(j.pod, j.Container)
	before := w.state.Actuated(c, findRun(j.held, j.ID))
	return func(ctx context.Context) (func(), error) {
		// A limit below what is in use would have the kernel kill the container.
		if limit := c.Resources.Limits.Memory().Value(); shrinks(before.Limits.Memory().Value(), limit) {
			stats, err := w.Runtime.ContainerStats(ctx, &rt.ContainerStatsRequest{ContainerId: j.ID})
			if err != nil {
				return nil, err
			}
			if usage := int64(stats.GetStats().GetMemory().GetUsageBytes().GetValue()); usage >= limit {
				return nil, belowUsage(fmt.Sprintf("container %q", c.Name), limit, usage)
			}
		}
		resources := spec.Resources(w.specNode(), j.pod, c)
		if w.Resources != nil {
			w.Resources.Adjust(j.pod, c, resources)
		}
		if _, err := w.Runtime.UpdateContainerResources(ctx, &rt.UpdateContainerResourcesRequest{ContainerId: j.ID, Linux: resources}); err != nil {
			// Even a refusal may have come after part of the work, and settles no earlier doubt.
			return func() { w.note(j.ID, func(n *plan.LocalState) { n.ResourcesUncertain = true }) }, err
		}
		return func() {
			w.note(j.ID, func(n *plan.LocalState) { n.Resources, n.ResourcesUncertain = &c.Resources, false })
		}, nil
	}
}

// shrinks compares two limits, of which 0 means none.
func shrinks(before, after int64) bool { return after > 0 && (before == 0 || after < before) }

func belowUsage(whose string, limit, usage int64) error {
	return fmt.Errorf("cannot decrease memory limits: attempting to set %s memory limit (%d) below current usage (%d)", whose, limit, usage)
}
