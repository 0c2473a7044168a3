package status

import (
	"cmp"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// reportedResources returns a running container's resources as its status has them: only if
// it has limits of its own do they include those that it inherits.
func reportedResources(pod *v1.Pod, c *v1.Container, actuated v1.ResourceRequirements) *v1.ResourceRequirements {
	if len(c.Resources.Limits) == 0 {
		return podspec.WithoutInherited(pod, c, &actuated)
	}
	return &actuated
}

// OwnResources returns what a status says that a container itself was given, or nil.
func OwnResources(pod *v1.Pod, status *v1.PodStatus, container string) *v1.ResourceRequirements {
	c, _ := podspec.Container(pod, container)
	shown := plan.ContainerStatus(status, container)
	if shown == nil || shown.Resources == nil {
		return nil
	}
	return podspec.WithoutInherited(pod, c, shown.Resources)
}

// setPodResources reports the pod as a whole, overhead included: what is allocated to it and,
// while it runs, what its cgroup has.
func setPodResources(status *v1.PodStatus, s *plan.State) {
	var options podresource.PodResourcesOptions
	status.AllocatedResources = podresource.PodRequests(s.Pod, options)
	if status.Phase != v1.PodRunning {
		status.Resources = &v1.ResourceRequirements{Requests: status.AllocatedResources, Limits: podresource.PodLimits(s.Pod, options)}
		return
	}
	pod := cmp.Or(s.Cgroup, s.CgroupTarget())
	requests := podresource.PodRequests(pod, options)
	status.Resources = withSize(pod.Spec.Resources, func(name v1.ResourceName) (_, _ resource.Quantity) {
		return requests[name], *podspec.Limit(pod, name)
	})
}

// PodLevelResources returns the resources at pod level that an earlier agent had given a pod. They differ from the
// spec's only in a resize. checkpointed is nil if the pod has no record. The status is the second
// choice, since it does not say which of its amounts are only sums over the containers.
func PodLevelResources(pod *v1.Pod, status *v1.PodStatus, checkpointed *v1.ResourceRequirements) *v1.ResourceRequirements {
	wanted := pod.Spec.Resources
	settled := status.ObservedGeneration == pod.Generation &&
		podspec.Condition(status.Conditions, v1.PodResizePending) == nil && podspec.Condition(status.Conditions, v1.PodResizeInProgress) == nil
	// An agent that cannot resize at pod level has written neither.
	unrecorded := status.Resources == nil && (checkpointed == nil || plan.SameSize(*checkpointed, v1.ResourceRequirements{}))
	if wanted == nil || settled || unrecorded {
		return wanted
	}
	return withSize(wanted, func(name v1.ResourceName) (request, limit resource.Quantity) {
		if checkpointed != nil {
			return checkpointed.Requests[name], checkpointed.Limits[name]
		}
		own := func(shown, wanted v1.ResourceList) (amount resource.Quantity) {
			if _, set := wanted[name]; set {
				amount = shown[name].DeepCopy()
				amount.Sub(pod.Spec.Overhead[name])
			}
			return amount
		}
		return own(status.Resources.Requests, wanted.Requests), own(status.Resources.Limits, wanted.Limits)
	})
}

// withSize returns a copy of resources, which may be nil, with other CPU and memory. It leaves out what is not positive.
func withSize(resources *v1.ResourceRequirements, size func(v1.ResourceName) (request, limit resource.Quantity)) *v1.ResourceRequirements {
	sized := cmp.Or(resources.DeepCopy(), &v1.ResourceRequirements{})
	for _, name := range podspec.Resizable() {
		request, limit := size(name)
		podspec.SetAmount(&sized.Requests, name, request)
		podspec.SetAmount(&sized.Limits, name, limit)
	}
	return sized
}
