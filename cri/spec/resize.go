package spec

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// Infeasible says why the node's policies rule out resizing a pod from the
// resources that it has to those that it wants, or returns "".
func Infeasible(node Node, has, wants *v1.Pod) string {
	guaranteed := podspec.QOS(wants) == v1.PodQOSGuaranteed
	for after := range podspec.Containers(wants) {
		before, _ := podspec.Container(has, after.Name)
		changes := func(name v1.ResourceName) bool {
			return before != nil && !before.Resources.Requests[name].Equal(after.Resources.Requests[name])
		}
		restarts := slices.Contains(after.ResizePolicy, v1.ContainerResizePolicy{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer})
		switch {
		case guaranteed && node.StaticCPUs && changes(v1.ResourceCPU):
			return `Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static"`
		case guaranteed && node.StaticMemory && changes(v1.ResourceMemory):
			return `Resize is infeasible for Guaranteed Pods alongside Memory Manager policy "Static"`
		case changes(v1.ResourceMemory) && !restarts && (MaySwap(node, has, before) || MaySwap(node, wants, after)):
			return "In-place resize of containers with swap is not supported."
		}
	}
	return ""
}
