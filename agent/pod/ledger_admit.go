package pod

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/admission"
	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

const rejectedPrefix = "Pod was rejected: "

// admit tries to admit a pod that has no verdict yet. The pod is woken when it is
// worth another try. If fresh is false and the node's labels are the obstacle, it
// gives no verdict and asks for a fresher node.
func (l *ledger) admit(uid types.UID, node *v1.Node, fresh bool) (wantsFresh bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[uid]
	if a.admitted || a.leaving || l.namesakeLingers(a) {
		return false
	}

	if l.refusal != nil {
		l.end(a, l.refusal)
		return false
	}

	// Room that others are giving back is waited for, and is never a cause to refuse.
	verdict := admission.Check(a.pod, &l.stayers, node, l.settings.Admission)
	switch {
	case verdict.Affinity && a.pod.Status.StartTime != nil:
		// It was admitted before a reboot, and labels do not evict.
	case verdict.Affinity && !fresh:
		return true
	case verdict.Reason != "":
		l.end(a, &plan.Eviction{Reason: verdict.Reason, Message: rejectedPrefix + verdict.Message, Rejected: true})
		return false
	case len(verdict.Preempt) > 0:
		for _, victim := range verdict.Preempt {
			l.end(l.accounts[victim.UID], &plan.Eviction{
				Reason: admission.PreemptReason, Message: admission.PreemptMessage, Disruption: admission.PreemptConditionMessage,
			})
		}
		return false
	default:
		if now := admission.Check(a.pod, &l.holders, node, l.settings.Admission); now.Reason != "" || len(now.Preempt) > 0 {
			return false
		}
	}
	a.admitted, a.resize.AllocatedGeneration = true, a.pod.Generation
	l.file(a)
	if a.pod != a.desired {
		l.grantResizes()
	}
	return false
}

func (l *ledger) refuse(reason, message string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refusal = nil; reason != "" {
		l.refusal = &plan.Eviction{Reason: reason, Message: rejectedPrefix + message, Rejected: true}
	}
}

// namesakeLingers reports whether an older version of a static pod is still stopping.
func (l *ledger) namesakeLingers(a *account) bool {
	if !podspec.IsStatic(a.pod) {
		return false
	}
	for _, other := range l.accounts {
		if other.leaving && !other.released && podspec.IsStatic(other.pod) && nameOf(other.pod) == nameOf(a.pod) {
			return true
		}
	}
	return false
}
