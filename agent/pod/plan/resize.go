package plan

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"keelson/cri"
	"keelson/internal/podspec"
)

func differs(a, b v1.ResourceRequirements, name v1.ResourceName) bool {
	return !a.Requests[name].Equal(b.Requests[name]) || !a.Limits[name].Equal(b.Limits[name])
}

// SameSize reports whether two containers have the same CPU and memory.
func SameSize(a, b v1.ResourceRequirements) bool {
	return !differs(a, b, v1.ResourceCPU) && !differs(a, b, v1.ResourceMemory)
}

// Actuated returns the resources that an instance has now. During a resize they differ from the spec's.
func (s *State) Actuated(c *v1.Container, instance *cri.Container) v1.ResourceRequirements {
	if instance.Running() && s.Local[instance.ID].Resources != nil {
		return *s.Local[instance.ID].Resources
	}
	return c.Resources
}

// Resizing reports whether the containers or the cgroup do not have the allocated resources yet.
func (s *State) Resizing() bool {
	return len(s.unactuated()) > 0 || s.Cgroup != nil && !s.cgroupUpToDate()
}

func (s *State) unactuated() (containers []*v1.Container) {
	for c := range podspec.Containers(s.Pod) {
		if !SameSize(c.Resources, s.Actuated(c, s.Latest(c.Name))) {
			containers = append(containers, c)
		}
	}
	return containers
}

func (s *State) resizeRestarts(c *v1.Container, instance *cri.Container) bool {
	return slices.ContainsFunc(c.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == v1.RestartContainer && differs(c.Resources, s.Actuated(c, instance), policy.ResourceName)
	})
}

// resize updates running containers, once the pod's cgroup is large enough for both sizes. It repeats the update
// of an instance whose resources are uncertain.
func (p *planner) resize() {
	for c, role := range podspec.Containers(p.Pod) {
		instance := p.Latest(c.Name)
		if !instance.Running() || role == podspec.Ephemeral || !p.Local[instance.ID].ResourcesUncertain && SameSize(c.Resources, p.Actuated(c, instance)) {
			continue
		}
		if p.cgroupUpToDate() && !p.resizeRestarts(c, instance) && p.Local[instance.ID].KillOrder == nil {
			p.do(Action{Kind: Resize, Container: c.Name, ID: instance.ID})
		}
	}
}

// CgroupTarget returns the pod to size the pod's cgroup for: each container with the larger of its actuated and
// its allocated resources. So the cgroup grows before its containers do, and shrinks after them.
func (s *State) CgroupTarget() *v1.Pod {
	unactuated := s.unactuated()
	if len(unactuated) == 0 {
		return s.Pod
	}
	target := s.Pod.DeepCopy()
	for _, c := range unactuated {
		actuated := s.Actuated(c, s.Latest(c.Name))
		larger, _ := podspec.Container(target, c.Name)
		for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
			if request := actuated.Requests[name]; request.Cmp(larger.Resources.Requests[name]) > 0 {
				if larger.Resources.Requests == nil {
					larger.Resources.Requests = v1.ResourceList{}
				}
				larger.Resources.Requests[name] = request
			}
			had, wasLimited := actuated.Limits[name]
			if limit, limited := larger.Resources.Limits[name]; !wasLimited {
				delete(larger.Resources.Limits, name)
			} else if limited && had.Cmp(limit) > 0 {
				larger.Resources.Limits[name] = had
			}
		}
	}
	return target
}

func (s *State) cgroupUpToDate() bool {
	return s.Cgroup != nil && SamePodSize(s.Cgroup, s.CgroupTarget())
}

// SamePodSize reports whether two versions of a pod ask for the same resources.
func SamePodSize(a, b *v1.Pod) bool {
	same := func(x, y v1.Container) bool { return SameSize(x.Resources, y.Resources) }
	none := &v1.ResourceRequirements{}
	return a == b || slices.EqualFunc(a.Spec.Containers, b.Spec.Containers, same) &&
		slices.EqualFunc(a.Spec.InitContainers, b.Spec.InitContainers, same) &&
		equality.Semantic.DeepEqual(cmp.Or(a.Spec.Resources, none), cmp.Or(b.Spec.Resources, none))
}
