package allocation

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"keelson/agent/admission"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// What has the pending resizes tried again, in the words of stock's metric.
const (
	podAdded      = "pods_added"
	podUpdated    = "pod_updated"
	podResized    = "pod_resized"
	podTerminated = "pod_terminated"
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
		e.Resize = status.Resize{AllocatedGeneration: e.Resize.AllocatedGeneration}
		a.reindex(e)
		return
	}
	e.Pod = withResources(pod, allocated.Spec.Resources, func(name string) *v1.ResourceRequirements {
		if c, _ := podspec.Container(allocated, name); c != nil {
			return &c.Resources
		}
		return nil
	})
	a.reindex(e)
	a.allocateResizes(podUpdated)
}

// withResources returns pod with other resources at pod level, and with each container's replaced by those
// that of gives, if any. It returns pod itself if they are the same.
func withResources(pod *v1.Pod, podLevel *v1.ResourceRequirements, of func(container string) *v1.ResourceRequirements) *v1.Pod {
	sized := pod
	if !plan.SameSize(ptr.Deref(podLevel, v1.ResourceRequirements{}), plan.PodLevel(pod)) {
		sized = pod.DeepCopy()
		sized.Spec.Resources = podLevel
	}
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
func (a *Allocator) allocateResizes(trigger string) {
	var waiting []*entry
	for _, e := range a.pending {
		if e.Admitted {
			waiting = append(waiting, e)
		}
	}
	slices.SortFunc(waiting, resizeOrder)
	for i := 0; i < len(waiting); {
		e := waiting[i]
		before := e.Resize
		if e.Resize = a.judgeResize(e); e.Resize.Reason == "" {
			e.Pod, e.Resize.AllocatedGeneration, e.Resize.GrantedAfter = e.desired, e.desired.Generation, trigger
			a.reindex(e)
			// It may have traded one resource for the other, and so made room for a pod before it.
			waiting, i, trigger = slices.Delete(waiting, i, i+1), 0, podResized
		} else {
			i++
		}
		if e.Resize != before || e.Pod == e.desired {
			e.wake()
		}
	}
}

// judgeResize leaves the reason empty if a pod's resize can be granted now.
func (a *Allocator) judgeResize(e *entry) status.Resize {
	r := status.Resize{AllocatedGeneration: e.Resize.AllocatedGeneration, Reason: v1.PodReasonInfeasible}
	r.Obstacle, r.Message = spec.ResizeObstacle(a.config.Spec, e.Pod, e.desired)
	switch {
	case r.Obstacle != "":
	case a.config.Gates.TurnedOff("InPlacePodLevelResourcesVerticalScaling") && !plan.SameSize(plan.PodLevel(e.Pod), plan.PodLevel(e.desired)):
		r.Obstacle, r.Message = "plr_feature_gate_off", "InPlacePodLevelResourcesVerticalScaling is disabled"
	default:
		if r.Reason, r.Message = admission.Resize(e.desired, &a.allocated, a.config.Node()); r.Reason == v1.PodReasonInfeasible {
			r.Obstacle = "insufficient_node_allocatable"
		}
	}
	return r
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
