package plan

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"keelson/cri"
	"keelson/internal/podspec"
)

// resizable returns the resources that can change in place.
func resizable() []v1.ResourceName { return []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} }

func differs(a, b v1.ResourceRequirements, name v1.ResourceName) bool {
	return !a.Requests[name].Equal(b.Requests[name]) || !a.Limits[name].Equal(b.Limits[name])
}

// SameSize reports whether two containers have the same CPU and memory.
func SameSize(a, b v1.ResourceRequirements) bool {
	return !differs(a, b, v1.ResourceCPU) && !differs(a, b, v1.ResourceMemory)
}

// Applied returns the resources that a run has now, which trail the spec during a resize.
func (s *State) Applied(c *v1.Container, run *cri.Container) v1.ResourceRequirements {
	if run.Running() && s.Notes[run.ID].Resources != nil {
		return *s.Notes[run.ID].Resources
	}
	return c.Resources
}

// Resizing reports whether the containers or the cgroup have yet to take on the granted resources.
func (s *State) Resizing() bool {
	return len(s.missized()) > 0 || s.Cgroup != nil && !s.cgroupFits()
}

func (s *State) missized() []*v1.Container {
	var containers []*v1.Container
	for c := range podspec.Containers(s.Pod) {
		if !SameSize(c.Resources, s.Applied(c, s.Latest(c.Name))) {
			containers = append(containers, c)
		}
	}
	return containers
}

func (s *State) resizeRestarts(c *v1.Container, run *cri.Container) bool {
	return slices.ContainsFunc(c.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == v1.RestartContainer && differs(c.Resources, s.Applied(c, run), policy.ResourceName)
	})
}

// resize updates running containers, once the pod's cgroup has room for both sizes.
// One whose size is in doubt is given it again.
func (p *planner) resize() {
	for c, role := range podspec.Containers(p.Pod) {
		run := p.Latest(c.Name)
		if !run.Running() || role == podspec.Ephemeral || !p.Notes[run.ID].Unsure && SameSize(c.Resources, p.Applied(c, run)) {
			continue
		}
		if p.cgroupFits() && !p.resizeRestarts(c, run) && p.Notes[run.ID].KillOrder == nil {
			p.do(Action{Kind: Resize, Container: c.Name, ID: run.ID})
		}
	}
}

// Envelope returns the pod that its cgroup must hold: each container at the larger
// of what it has and what it is granted. So the cgroup grows before its
// containers do, and shrinks after them.
func (s *State) Envelope() *v1.Pod {
	missized := s.missized()
	if len(missized) == 0 {
		return s.Pod
	}
	envelope := s.Pod.DeepCopy()
	for _, c := range missized {
		applied := s.Applied(c, s.Latest(c.Name))
		wide, _ := podspec.Container(envelope, c.Name)
		for _, name := range resizable() {
			if request := applied.Requests[name]; request.Cmp(wide.Resources.Requests[name]) > 0 {
				if wide.Resources.Requests == nil {
					wide.Resources.Requests = v1.ResourceList{}
				}
				wide.Resources.Requests[name] = request
			}
			had, wasLimited := applied.Limits[name]
			if limit, limited := wide.Resources.Limits[name]; !wasLimited {
				delete(wide.Resources.Limits, name)
			} else if limited && had.Cmp(limit) > 0 {
				wide.Resources.Limits[name] = had
			}
		}
	}
	return envelope
}

func (s *State) cgroupFits() bool {
	return s.Cgroup != nil && SamePodSize(s.Cgroup, s.Envelope())
}

// SamePodSize reports whether two versions of a pod ask for the same resources.
func SamePodSize(a, b *v1.Pod) bool {
	same := func(x, y v1.Container) bool { return SameSize(x.Resources, y.Resources) }
	none := &v1.ResourceRequirements{}
	return a == b || slices.EqualFunc(a.Spec.Containers, b.Spec.Containers, same) &&
		slices.EqualFunc(a.Spec.InitContainers, b.Spec.InitContainers, same) &&
		equality.Semantic.DeepEqual(cmp.Or(a.Spec.Resources, none), cmp.Or(b.Spec.Resources, none))
}
