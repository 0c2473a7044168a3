package allocation

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"keelson/agent/admission"
	"keelson/agent/pod/plan"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// Update takes a pod's newest spec. A change of its resources stays pending until it fits on the node.
func (a *Allocator) Update(pod *v1.Pod) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.pods[pod.UID]
	if !plan.SamePodSize(e.desired, pod) {
		a.resizeCount++
		e.resizeSeq = a.resizeCount
	}
	allocated := e.Pod
	e.desired, e.Pod = pod, pod
	e.terminating = e.terminating || isTerminating(pod)
	if !e.Admitted && pod.Status.StartTime == nil || plan.SamePodSize(allocated, pod) {
		e.Resize.Reason, e.Resize.Message = "", ""
		a.reindex(e)
		return
	}
	e.Pod = withResources(pod, func(name string) *v1.ResourceRequirements {
		if c, _ := podspec.Container(allocated, name); c != nil {
			return &c.Resources
		}
		return nil
	})
	a.reindex(e)
	a.allocateResizes()
}

// withResources returns pod with each container's resources replaced by those that of gives, if any.
func withResources(pod *v1.Pod, of func(container string) *v1.ResourceRequirements) *v1.Pod {
	sized := pod
	for c := range podspec.Containers(pod) {
		if resources := of(c.Name); resources != nil && !plan.SameSize(*resources, c.Resources) {
			if sized == pod {
				sized = pod.DeepCopy()
			}
			target, _ := podspec.Container(sized, c.Name)
			target.Resources = *resources
		}
	}
	return sized
}

// allocateResizes accepts, defers or declares infeasible each pending resize.
func (a *Allocator) allocateResizes() {
	var waiting []*entry
	for _, e := range a.pending {
		if e.Admitted {
			waiting = append(waiting, e)
		}
	}
	slices.SortFunc(waiting, resizeOrder)
	for _, e := range waiting {
		before := e.Resize
		e.Resize.Reason, e.Resize.Message = admission.Resize(e.desired, &a.allocated, a.config.Node())
		if message := spec.ResizeInfeasibleReason(a.config.Spec, e.Pod, e.desired); message != "" {
			e.Resize.Reason, e.Resize.Message = v1.PodReasonInfeasible, message
		}
		if e.Resize.Reason == "" {
			e.Pod, e.Resize.AllocatedGeneration = e.desired, e.desired.Generation
			a.reindex(e)
		}
		if e.Resize != before || e.Pod == e.desired {
			e.wake()
		}
	}
}

// resizeOrder puts first the pods whose requests do not grow, then those of higher priority, then Guaranteed ones,
// then those that have waited longest.
func resizeOrder(x, y *entry) int {
	rank := func(e *entry) []int64 {
		has := resourcehelper.PodRequests(e.Pod, resourcehelper.PodResourcesOptions{})
		wants := resourcehelper.PodRequests(e.desired, resourcehelper.PodResourcesOptions{})
		var grows, unguaranteed int64
		if wants.Cpu().Cmp(*has.Cpu()) > 0 || wants.Memory().Cmp(*has.Memory()) > 0 {
			grows = 1
		}
		if podspec.QOS(e.Pod) != v1.PodQOSGuaranteed {
			unguaranteed = 1
		}
		return []int64{grows, -int64(*cmp.Or(e.Pod.Spec.Priority, new(int32))), unguaranteed, int64(e.resizeSeq)}
	}
	return slices.Compare(rank(x), rank(y))
}
