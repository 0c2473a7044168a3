// Package admission owns the decision whether the node admits a pod, or a resize of one. Check and Resize do no
// I/O. They do the job of stock's admit handlers and critical pod preemption, with the same reasons and messages.
package admission

import (
	"cmp"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/gates"
	"keelson/internal/podspec"
)

// Policy is what the node's configuration, kernel and runtime allow.
type Policy struct {
	// AllowedUnsafeSysctls are names, or prefixes that end in an asterisk.
	AllowedUnsafeSysctls []string
	// AppArmor says that the host can enforce profiles.
	AppArmor bool
	// SupplementalGroupsPolicy says that the runtime supports the Strict policy.
	SupplementalGroupsPolicy bool
	// Gates matter only where the operator has turned one off.
	Gates gates.Set
}

// A Result is the result of Check. The pod is admitted if Reason is empty.
type Result struct {
	Reason, Message string
	// Preempt are the pods to evict before this one, which is critical, may start.
	Preempt []*v1.Pod
	// Shortage means that the pod lacks only resources or host ports, which other pods may free when they terminate.
	Shortage bool
	// Affinity means that the node's labels do not match the pod, so a newer copy of the Node may give another result.
	Affinity bool
}

// The reason and messages in the status and the event of a preempted pod.
const (
	PreemptReason           = "Preempting"
	PreemptMessage          = "Preempted in order to admit critical pod"
	PreemptConditionMessage = "Pod was preempted by Kubelet to accommodate a critical pod."
)

// Check decides whether a pod may run on the node. others are the admitted pods that have not
// terminated, and may be nil.
func Check(pod *v1.Pod, others *AdmittedPods, node *v1.Node, policy Policy) Result {
	for _, result := range []Result{
		checkOS(pod), checkFields(pod), checkGates(pod, policy),
		checkSysctls(pod, policy), checkGroups(pod, policy), checkAppArmor(pod, policy), checkPressure(pod, node),
	} {
		if result.Reason != "" {
			return result
		}
	}
	others = cmp.Or(others, &AdmittedPods{})
	placement := checkPlacement(pod, others, node)
	short := shortages(pod, others, node)
	switch {
	case len(short) == 0, podspec.IsCritical(pod) && placement.Reason != "":
		return placement
	case !podspec.IsCritical(pod):
		return Result{
			Reason: "OutOf" + string(short[0].name), Message: short[0].String(),
			Shortage: placement.Reason == "" || placement.Shortage, Affinity: placement.Affinity,
		}
	}
	victims, ok := chooseVictims(pod, others, short)
	if !ok {
		return Result{Reason: "UnexpectedAdmissionError", Shortage: true, Message: fmt.Sprintf(
			"Unexpected error while attempting to recover from admission failure: preemption: no set of running pods found to reclaim resources: %s", short[0])}
	}
	return Result{Preempt: victims}
}

// Resize decides whether a running pod may have the resources that it now asks
// for. The reason is empty, v1.PodReasonDeferred or v1.PodReasonInfeasible.
// Labels and taints play no part: the pod is on the node already.
func Resize(desired *v1.Pod, others *AdmittedPods, node *v1.Node) (reason, message string) {
	if podspec.IsStatic(desired) {
		return v1.PodReasonInfeasible, "In-place resize of static-pods is not supported"
	}
	short := slices.DeleteFunc(shortages(desired, others, node), func(s shortage) bool {
		return s.name != v1.ResourceCPU && s.name != v1.ResourceMemory
	})
	for _, s := range slices.Backward(short) { // memory is named first
		if s.requested > s.capacity {
			return v1.PodReasonInfeasible, fmt.Sprintf("Node didn't have enough capacity: %s, requested: %d, capacity: %d", s.name, s.requested, s.capacity)
		}
	}
	if len(short) > 0 {
		return v1.PodReasonDeferred, short[0].String()
	}
	return "", ""
}
