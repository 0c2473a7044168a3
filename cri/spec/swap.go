package spec

import (
	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// MaySwap reports whether a container gets a share of the node's swap. Those that
// were promised all their memory do not, nor do those that asked for none.
func MaySwap(node Node, pod *v1.Pod, c *v1.Container) bool {
	return node.LimitedSwap && node.CgroupV2 && node.Host.SwapControl &&
		podspec.QOS(pod) == v1.PodQOSBurstable && !podspec.IsCritical(pod) &&
		!c.Resources.Requests.Memory().Equal(*c.Resources.Limits.Memory())
}

// swapLimit gives a container the same share of the swap as it requests of the memory.
func swapLimit(node Node, pod *v1.Pod, c *v1.Container) int64 {
	request, memory := c.Resources.Requests.Memory().Value(), node.Capacity.Memory().Value()
	if !MaySwap(node, pod, c) || request > memory || memory == 0 {
		return 0
	}
	return int64(float64(request) / float64(memory) * float64(node.Swap))
}
