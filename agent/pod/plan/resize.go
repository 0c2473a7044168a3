package plan

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/cri"
	"keelson/internal/podspec"
)

func differs(a, b v1.ResourceRequirements, name v1.ResourceName) bool {
	return !a.Requests[name].Equal(b.Requests[name]) || !a.Limits[name].Equal(b.Limits[name])
}

// SameSize reports whether two containers, or two pods at pod level, have the same CPU and memory.
func SameSize(a, b v1.ResourceRequirements) bool {
	return !differs(a, b, v1.ResourceCPU) && !differs(a, b, v1.ResourceMemory)
}

// Allocated returns the resources that a container should have, with the limits that it inherits from its pod.
func (s *State) Allocated(c *v1.Container) *v1.ResourceRequirements {
	return podspec.WithInherited(s.Pod.Spec.Resources, &c.Resources)
}

// Actuated returns the resources that an instance has now. During a resize they differ from the allocated ones.
func (s *State) Actuated(c *v1.Container, instance *cri.Container) v1.ResourceRequirements {
	if instance.Running() && s.Local[instance.ID].Resources != nil {
		return *s.Local[instance.ID].Resources
	}
	return *s.Allocated(c)
}

// PodLevel returns a pod's own resources, which are empty if it has none.
func PodLevel(pod *v1.Pod) v1.ResourceRequirements {
	return ptr.Deref(pod.Spec.Resources, v1.ResourceRequirements{})
}

// ActuatedPodLevel returns the resources at pod level that the pod's cgroup has now.
func (s *State) ActuatedPodLevel() v1.ResourceRequirements {
	if s.Cgroup == nil && s.AdoptedPodLevel != nil {
		return *s.AdoptedPodLevel
	}
	return PodLevel(cmp.Or(s.Cgroup, s.Pod))
}

// Resizing reports whether the containers or the cgroup do not have the allocated resources yet.
func (s *State) Resizing() bool {
	return len(s.unactuated()) > 0 || s.adoptedInResize() || s.Cgroup != nil && !s.cgroupUpToDate()
}

// adoptedInResize reports whether an earlier agent left the cgroup with other resources at pod level.
func (s *State) adoptedInResize() bool {
	return s.Cgroup == nil && !SameSize(s.ActuatedPodLevel(), PodLevel(s.Pod))
}

func (s *State) unactuated() (containers []*v1.Container) {
	for c := range podspec.Containers(s.Pod) {
		if !SameSize(*s.Allocated(c), s.Actuated(c, s.Latest(c.Name))) {
			containers = append(containers, c)
		}
	}
	return containers
}

func (s *State) resizeRestarts(c *v1.Container, instance *cri.Container) bool {
	return slices.ContainsFunc(c.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == v1.RestartContainer && differs(*s.Allocated(c), s.Actuated(c, instance), policy.ResourceName)
	})
}

// resize updates running containers, once the pod's cgroup is large enough for both sizes. It repeats the update
// of an instance whose resources are uncertain.
func (p *planner) resize() {
	for c := range podspec.Containers(p.Pod) {
		instance := p.Latest(c.Name)
		if !instance.Running() || !p.Local[instance.ID].ResourcesUncertain && SameSize(*p.Allocated(c), p.Actuated(c, instance)) {
			continue
		}
		if p.cgroupUpToDate() && !p.resizeRestarts(c, instance) && p.Local[instance.ID].KillOrder == nil {
			p.do(Action{Kind: Resize, Container: c.Name, ID: instance.ID})
		}
	}
}

// CgroupTarget returns the pod to size the pod's cgroup for: it and each container with the larger of its
// actuated and its allocated resources. So the cgroup grows before its containers do, and shrinks after them.
func (s *State) CgroupTarget() *v1.Pod {
	unactuated := s.unactuated()
	if len(unactuated) == 0 && !s.adoptedInResize() {
		return s.Pod
	}
	target := s.Pod.DeepCopy()
	for _, c := range unactuated {
		larger, _ := podspec.Container(target, c.Name)
		enlarge(&larger.Resources, s.Actuated(c, s.Latest(c.Name)))
	}
	if target.Spec.Resources != nil {
		enlarge(target.Spec.Resources, s.ActuatedPodLevel())
	}
	return target
}

// enlarge raises each amount that is smaller than the actuated one. No limit is the largest limit.
func enlarge(r *v1.ResourceRequirements, actuated v1.ResourceRequirements) {
	for _, name := range podspec.Resizable() {
		if had := actuated.Requests[name]; had.Cmp(r.Requests[name]) > 0 {
			podspec.SetAmount(&r.Requests, name, had)
		}
		if had, limit := actuated.Limits[name], r.Limits[name]; had.IsZero() || !limit.IsZero() && had.Cmp(limit) > 0 {
			podspec.SetAmount(&r.Limits, name, had)
		}
	}
}

func (s *State) cgroupUpToDate() bool {
	return s.Cgroup != nil && SamePodSize(s.Cgroup, s.CgroupTarget())
}

// SamePodSize reports whether two versions of a pod ask for the same resources.
func SamePodSize(a, b *v1.Pod) bool {
	same := func(x, y v1.Container) bool { return SameSize(x.Resources, y.Resources) }
	return a == b || slices.EqualFunc(a.Spec.Containers, b.Spec.Containers, same) &&
		slices.EqualFunc(a.Spec.InitContainers, b.Spec.InitContainers, same) &&
		SameSize(PodLevel(a), PodLevel(b))
}
