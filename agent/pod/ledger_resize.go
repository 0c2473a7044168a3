package pod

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

// update takes a pod's newest spec. A change of its resources is a wish, to be granted if there is room.
func (l *ledger) update(pod *v1.Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[pod.UID]
	if !plan.SamePodSize(a.desired, pod) {
		l.turn++
		a.asked = l.turn
	}
	granted := a.pod
	a.desired, a.pod = pod, pod
	a.leaving = a.leaving || isLeaving(pod)
	if !a.admitted && pod.Status.StartTime == nil || plan.SamePodSize(granted, pod) {
		a.resize.Reason, a.resize.Message = "", ""
		l.file(a)
		return
	}
	a.pod = withResources(pod, func(name string) *v1.ResourceRequirements {
		if c, _ := podspec.Container(granted, name); c != nil {
			return &c.Resources
		}
		return nil
	})
	l.file(a)
	l.grantResizes()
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

// grantResizes answers each pod that wants other resources than it has.
func (l *ledger) grantResizes() {
	var waiting []*account
	for _, a := range l.askers {
		if a.admitted {
			waiting = append(waiting, a)
		}
	}
	slices.SortFunc(waiting, resizeOrder)
	for _, a := range waiting {
		before := a.resize
		a.resize.Reason, a.resize.Message = admission.Resize(a.desired, &l.holders, l.node())
		if fixed := spec.Infeasible(l.settings.Spec, a.pod, a.desired); fixed != "" {
			a.resize.Reason, a.resize.Message = v1.PodReasonInfeasible, fixed
		}
		if a.resize.Reason == "" {
			a.pod, a.resize.AllocatedGeneration = a.desired, a.desired.Generation
			l.file(a)
		}
		if a.resize != before || a.pod == a.desired {
			a.wake()
		}
	}
}

// resizeOrder puts first the pods that free room, then those of higher priority,
// then Guaranteed ones, then those that have waited longest.
func resizeOrder(a, b *account) int {
	rank := func(a *account) []int64 {
		has := resourcehelper.PodRequests(a.pod, resourcehelper.PodResourcesOptions{})
		wants := resourcehelper.PodRequests(a.desired, resourcehelper.PodResourcesOptions{})
		var grows, unguaranteed int64
		if wants.Cpu().Cmp(*has.Cpu()) > 0 || wants.Memory().Cmp(*has.Memory()) > 0 {
			grows = 1
		}
		if podspec.QOS(a.pod) != v1.PodQOSGuaranteed {
			unguaranteed = 1
		}
		return []int64{grows, -int64(*cmp.Or(a.pod.Spec.Priority, new(int32))), unguaranteed, int64(a.asked)}
	}
	return slices.Compare(rank(a), rank(b))
}
