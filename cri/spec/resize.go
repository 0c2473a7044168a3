package spec

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// ResizeInfeasibleReason returns why the node's CPU, memory or swap policy forbids resizing a pod from current to desired, or "".
func ResizeInfeasibleReason(node Node, current, desired *v1.Pod) string {
	guaranteed := podspec.QOS(desired) == v1.PodQOSGuaranteed
	for after := range podspec.Containers(desired) {
		before, _ := podspec.Container(current, after.Name)
		changes := func(name v1.ResourceName) bool {
			return before != nil && !before.Resources.Requests[name].Equal(after.Resources.Requests[name])
		}
		restarts := slices.Contains(after.ResizePolicy, v1.ContainerResizePolicy{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer})
		switch {
		case guaranteed && node.StaticCPUs && changes(v1.ResourceCPU):
			return `Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static"`
		case guaranteed && node.StaticMemory && changes(v1.ResourceMemory):
			return `Resize is infeasible for Guaranteed Pods alongside Memory Manager policy "Static"`
		case changes(v1.ResourceMemory) && !restarts && (maySwap(node, current, before) || maySwap(node, desired, after)):
			return "In-place resize of containers with swap is not supported."
		}
	}
	return ""
}
