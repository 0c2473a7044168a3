package podspec

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"
)

// Resizable lists the resources that can change while a pod runs.
func Resizable() [2]v1.ResourceName { return [...]v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} }

// SetAmount sets an entry of a list that may be nil, or removes it if the amount is not positive.
func SetAmount(list *v1.ResourceList, name v1.ResourceName, amount resource.Quantity) {
	switch {
	case amount.Sign() <= 0:
		delete(*list, name)
	case *list == nil:
		*list = v1.ResourceList{name: amount}
	default:
		(*list)[name] = amount
	}
}

// Limit returns the limit of a pod as a whole, overhead included. It is zero, for none, unless the
// pod has one at pod level or on every container.
func Limit(pod *v1.Pod, name v1.ResourceName) *resource.Quantity {
	if pod.Spec.Resources == nil || !hasLimit(pod.Spec.Resources, name) {
		for c, role := range Containers(pod) {
			if role != Ephemeral && !hasLimit(&c.Resources, name) {
				return &resource.Quantity{}
			}
		}
	}
	return new(podresource.PodLimits(pod, podresource.PodResourcesOptions{})[name])
}

func hasLimit(r *v1.ResourceRequirements, name v1.ResourceName) bool {
	limit := r.Limits[name]
	return limit.Sign() > 0
}

// Inherits reports whether a container has no limit of its own for a resource, and so gets the one at pod level.
func Inherits(podLevel, own *v1.ResourceRequirements, name v1.ResourceName) bool {
	return podLevel != nil && hasLimit(podLevel, name) && !hasLimit(own, name)
}

// WithInherited returns a container's resources with the CPU and memory limits that it inherits.
// It returns own itself if there are none.
func WithInherited(podLevel, own *v1.ResourceRequirements) *v1.ResourceRequirements {
	all := own
	for _, name := range Resizable() {
		if Inherits(podLevel, own, name) {
			all = all.DeepCopy()
			SetAmount(&all.Limits, name, podLevel.Limits[name])
		}
	}
	return all
}

// WithoutInherited returns a copy of resources without the limits that container c inherits from its pod.
func WithoutInherited(pod *v1.Pod, c *v1.Container, resources *v1.ResourceRequirements) *v1.ResourceRequirements {
	own := resources.DeepCopy()
	for _, name := range Resizable() {
		if Inherits(pod.Spec.Resources, &c.Resources, name) {
			delete(own.Limits, name)
		}
	}
	return own
}
