package allocation

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/admission"
	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// RejectedPrefix begins the status message of a rejected pod.
const RejectedPrefix = "Pod was rejected: "

// Rejection returns the eviction of a pod that the node does not accept.
func Rejection(reason, message string) *plan.Eviction {
	return &plan.Eviction{Reason: reason, Message: RejectedPrefix + message, Rejected: true}
}

// Admit admits or rejects a pod, or leaves it pending. If the node's labels do not match the pod and fresh is
// false, it decides nothing, and asks to be called again with a Node that has just been read from the API server.
func (a *Allocator) Admit(uid types.UID, node *v1.Node, fresh bool) (needsFreshNode bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.pods[uid]
	if e.Admitted || e.terminating || a.oldStaticPodRemains(e) {
		return false
	}

	if rejection := a.config.RejectAll(); rejection != nil {
		a.setEviction(e, rejection)
		return false
	}

	// Only the active pods can cause a rejection. The pod waits for the resources of terminating ones.
	result := admission.Check(e.Pod, &a.active, node, a.config.Policy)
	switch {
	case result.Affinity && e.Pod.Status.StartTime != nil:
		// It was admitted before a reboot, and labels do not evict.
	case result.Affinity && !fresh:
		return true
	case result.Reason != "":
		a.setEviction(e, Rejection(result.Reason, result.Message))
		return false
	case len(result.Preempt) > 0:
		for _, victim := range result.Preempt {
			a.setEviction(a.pods[victim.UID], &plan.Eviction{
				Reason: admission.PreemptReason, Message: admission.PreemptMessage, Disruption: admission.PreemptConditionMessage, Preempted: true,
			})
		}
		return false
	default:
		if now := admission.Check(e.Pod, &a.allocated, node, a.config.Policy); now.Reason != "" || len(now.Preempt) > 0 {
			return false
		}
	}
	e.Admitted, e.Resize.AllocatedGeneration = true, e.Pod.Generation
	a.reindex(e)
	if e.Pod != e.desired {
		a.allocateResizes(podAdded)
	}
	return false
}

// oldStaticPodRemains reports whether an older version of a static pod is still stopping.
func (a *Allocator) oldStaticPodRemains(e *entry) bool {
	if !podspec.IsStatic(e.Pod) {
		return false
	}
	for _, other := range a.pods {
		if other.terminating && !other.released && podspec.IsStatic(other.Pod) && podspec.Name(other.Pod) == podspec.Name(e.Pod) {
			return true
		}
	}
	return false
}
