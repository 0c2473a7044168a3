package spec

import (
	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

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
