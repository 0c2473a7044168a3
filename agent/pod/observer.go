package pod

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// observed returns the pod as Dependencies.Observer is given it: nil once no source has it.
func (v *snapshot) observed() *v1.Pod {
	if v.gone || v.isOrphan() {
		return nil
	}
	// Until the first sync, the status is the API server's copy, which may date from before a reboot.
	stale := func(c v1.PodCondition) bool {
		return !v.admitted && c.Status == v1.ConditionTrue && (c.Type == v1.PodReady || c.Type == v1.ContainersReady)
	}
	if v.pod.Status.Phase != "" && !slices.ContainsFunc(v.pod.Status.Conditions, stale) {
		return v.pod
	}
	pod := *v.pod
	pod.Status.Phase, pod.Status.Conditions = cmp.Or(pod.Status.Phase, v1.PodPending), slices.Clone(pod.Status.Conditions)
	for i, c := range pod.Status.Conditions {
		if stale(c) {
			pod.Status.Conditions[i].Status, pod.Status.Conditions[i].Reason = v1.ConditionFalse, "ContainersNotReady"
		}
	}
	return &pod
}

// isOrphan is true for a pod that is known only from what it left on the node.
func (v *snapshot) isOrphan() bool { return len(v.pod.Spec.Containers) == 0 }
