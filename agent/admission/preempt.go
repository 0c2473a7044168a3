package admission

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

type candidate struct {
	pod   *v1.Pod
	frees amounts
}

// chooseVictims picks the pods to preempt for a critical pod. It takes pods of a QoS class only for what
// all the lower classes together cannot free. Within a class it prefers fewer pods, and then smaller ones.
func chooseVictims(pod *v1.Pod, others *AdmittedPods, short []shortage) (victims []*v1.Pod, enough bool) {
	need := amounts{}
	for _, s := range short {
		need[s.name] = s.requested - (s.capacity - s.used)
	}
	classes := []v1.PodQOSClass{v1.PodQOSBestEffort, v1.PodQOSBurstable, v1.PodQOSGuaranteed}
	tiers := make([][]candidate, len(classes))
	for _, other := range others.pods {
		if i := slices.Index(classes, podspec.QOS(other)); i >= 0 && other.UID != pod.UID && canPreempt(pod, other) {
			tiers[i] = append(tiers[i], candidate{other, requests(other)})
		}
	}
	if len(need.remaining(slices.Concat(tiers...)...)) > 0 {
		return nil, false
	}
	for i, tier := range slices.Backward(tiers) {
		for gap := need.remaining(slices.Concat(tiers[:i]...)...); len(gap) > 0; {
			best := slices.MinFunc(tier, func(a, b candidate) int {
				return cmp.Or(
					cmp.Compare(gap.unmet(a), gap.unmet(b)),
					cmp.Compare(a.frees[v1.ResourceMemory], b.frees[v1.ResourceMemory]),
					cmp.Compare(a.frees[v1.ResourceCPU], b.frees[v1.ResourceCPU]),
					cmp.Compare(a.pod.UID, b.pod.UID),
				)
			})
			tier = slices.DeleteFunc(tier, func(c candidate) bool { return c.pod == best.pod })
			gap, need = gap.remaining(best), need.remaining(best)
			victims = append(victims, best.pod)
		}
	}
	slices.Reverse(victims) // the lowest class goes first
	return victims, true
}

// canPreempt reports whether a critical pod may preempt another pod.
func canPreempt(critical, other *v1.Pod) bool {
	mine, theirs := critical.Spec.Priority, other.Spec.Priority
	return !podspec.IsCritical(other) || mine != nil && theirs != nil && *mine > *theirs
}

// remaining returns what is still needed once some pods are gone.
func (need amounts) remaining(gone ...candidate) amounts {
	left := amounts{}
	for name, n := range need {
		for _, c := range gone {
			n -= c.frees[name]
		}
		if n > 0 {
			left[name] = n
		}
	}
	return left
}

// unmet scores how much would still be needed after preempting a pod. Zero means nothing.
func (need amounts) unmet(c candidate) float64 {
	var score float64
	for _, name := range slices.Sorted(maps.Keys(need)) { // a fixed order keeps ties exact
		part := float64(max(need[name]-c.frees[name], 0)) / float64(need[name])
		score += part * part
	}
	return score
}
