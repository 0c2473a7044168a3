package spec

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	podresource "k8s.io/component-helpers/resource"

	"keelson/internal/podspec"
)

// IsPinnable reports whether the static CPU and memory policies apply to a pod:
// it is Guaranteed by its containers' resources, and has none at the pod's level.
func IsPinnable(pod *v1.Pod) bool {
	return podspec.QOS(pod) == v1.PodQOSGuaranteed && !podresource.IsPodLevelResourcesSet(pod)
}

// ExclusiveCPUs returns how many CPUs a container has to itself under the static CPU policy.
func ExclusiveCPUs(pod *v1.Pod, c *v1.Container) int {
	if milli := c.Resources.Requests.Cpu().MilliValue(); milli%1000 == 0 && IsPinnable(pod) {
		return int(milli / 1000)
	}
	return 0
}

// HasExclusiveCPUs reports whether any of a pod's containers has CPUs to itself under the static CPU policy.
func HasExclusiveCPUs(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if ExclusiveCPUs(pod, c) > 0 {
			return true
		}
	}
	return false
}

// maySwap reports whether a container gets a share of the node's swap under LimitedSwap. It must be in a
// Burstable pod that is not critical, and its memory request must differ from its limit.
func maySwap(node Node, pod *v1.Pod, c *v1.Container) bool {
	return node.LimitedSwap && node.CgroupV2 && node.Host.SwapControl &&
		podspec.QOS(pod) == v1.PodQOSBurstable && !podspec.IsCritical(pod) &&
		!c.Resources.Requests.Memory().Equal(*c.Resources.Limits.Memory())
}

// swapLimit gives a container the same share of the swap as it requests of the memory.
func swapLimit(node Node, pod *v1.Pod, c *v1.Container) int64 {
	request, memory := c.Resources.Requests.Memory().Value(), node.Capacity.Memory().Value()
	if !maySwap(node, pod, c) || request > memory || memory == 0 {
		return 0
	}
	return int64(float64(request) / float64(memory) * float64(node.Swap))
}

// ResizeObstacle returns why the node's CPU, memory or swap policy forbids resizing a pod from current to
// desired, as a metric's label and as a message. Both are empty if none does.
func ResizeObstacle(node Node, current, desired *v1.Pod) (label, message string) {
	guaranteed := podspec.QOS(desired) == v1.PodQOSGuaranteed
	for after := range podspec.Containers(desired) {
		before, _ := podspec.Container(current, after.Name)
		changes := func(name v1.ResourceName) bool {
			return before != nil && !before.Resources.Requests[name].Equal(after.Resources.Requests[name])
		}
		restarts := slices.Contains(after.ResizePolicy, v1.ContainerResizePolicy{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer})
		switch {
		case guaranteed && node.StaticCPUs && changes(v1.ResourceCPU):
			return "guaranteed_pod_cpu_manager_static_policy", `Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static"`
		case guaranteed && node.StaticMemory && changes(v1.ResourceMemory):
			return "guaranteed_pod_memory_manager_static_policy", `Resize is infeasible for Guaranteed Pods alongside Memory Manager policy "Static"`
		case changes(v1.ResourceMemory) && !restarts && (maySwap(node, current, before) || maySwap(node, desired, after)):
			return "swap_limitation", "In-place resize of containers with swap is not supported."
		}
	}
	return "", ""
}
