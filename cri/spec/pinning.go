package spec

import (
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
