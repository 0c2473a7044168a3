package status

import (
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// inheritedLimits returns the pod's own limits that hold for a container with none of that kind.
func inheritedLimits(pod *v1.Pod, c *v1.Container) v1.ResourceList {
	if pod.Spec.Resources == nil {
		return nil
	}
	inherited := v1.ResourceList{}
	for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
		limit, limited := pod.Spec.Resources.Limits[name]
		if _, own := c.Resources.Limits[name]; limited && !own {
			inherited[name] = limit
		}
	}
	return inherited
}

// reportedResources returns a running container's resources as its status has them: if
// it has limits at all, they include those that it inherits.
func reportedResources(pod *v1.Pod, c *v1.Container, actuated v1.ResourceRequirements) *v1.ResourceRequirements {
	shown := actuated.DeepCopy()
	if len(shown.Limits) > 0 {
		for name, limit := range inheritedLimits(pod, c) {
			shown.Limits[name] = limit
		}
	}
	return shown
}

// OwnResources returns what a status says that a container itself was given, or nil.
func OwnResources(pod *v1.Pod, status *v1.PodStatus, container string) *v1.ResourceRequirements {
	c, _ := podspec.Container(pod, container)
	shown := plan.ContainerStatus(status, container)
	if shown == nil || shown.Resources == nil {
		return nil
	}
	own := shown.Resources.DeepCopy()
	for name := range inheritedLimits(pod, c) {
		delete(own.Limits, name)
	}
	return own
}
