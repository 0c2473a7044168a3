package node

import (
	"cmp"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A conditionText is the reason and message of a condition in one state, and the reason of the event for the transition
// to it. They are the same as stock's, because alerts match on them.
type conditionText struct{ reason, message, event string }

// An ownCondition is a condition that the kubelet writes. Conditions of other types are left alone.
type ownCondition struct {
	kind            v1.NodeConditionType
	ifTrue, ifFalse conditionText
}

func ownConditions() []ownCondition {
	return []ownCondition{
		{v1.NodeMemoryPressure,
			conditionText{"KubeletHasInsufficientMemory", "kubelet has insufficient memory available", "NodeHasInsufficientMemory"},
			conditionText{"KubeletHasSufficientMemory", "kubelet has sufficient memory available", "NodeHasSufficientMemory"}},
		{v1.NodeDiskPressure,
			conditionText{"KubeletHasDiskPressure", "kubelet has disk pressure", "NodeHasDiskPressure"},
			conditionText{"KubeletHasNoDiskPressure", "kubelet has no disk pressure", "NodeHasNoDiskPressure"}},
		{v1.NodePIDPressure,
			conditionText{"KubeletHasInsufficientPID", "kubelet has insufficient PID available", "NodeHasInsufficientPID"},
			conditionText{"KubeletHasSufficientPID", "kubelet has sufficient PID available", "NodeHasSufficientPID"}},
		{v1.NodeReady,
			conditionText{"KubeletReady", "kubelet is posting ready status", "NodeReady"},
			conditionText{"KubeletNotReady", "", "NodeNotReady"}},
	}
}

func (c ownCondition) statusAndText(isTrue bool) (v1.ConditionStatus, conditionText) {
	if isTrue {
		return v1.ConditionTrue, c.ifTrue
	}
	return v1.ConditionFalse, c.ifFalse
}

// conditions returns the Node's conditions with the kubelet's own updated. An unchanged one keeps its timestamps.
func conditions(before *v1.Node, local localState, now time.Time) []v1.NodeCondition {
	all := slices.Clone(before.Status.Conditions)
	for _, own := range ownConditions() {
		status, text := own.statusAndText(local.pressure[own.kind])
		if own.kind != v1.NodeReady && local.pressure == nil {
			status, text = own.statusAndText(Condition(before, own.kind).Status == v1.ConditionTrue)
		} else if own.kind == v1.NodeReady {
			reasons := notReadyReasons(local, readyThisBoot(before, local.machine))
			if status, text = own.statusAndText(len(reasons) == 0); len(reasons) > 0 {
				text.message = strings.Join(reasons, "; ")
			}
			if local.networkNote != "" {
				text.message += "; " + local.networkNote
			}
		}
		i := slices.IndexFunc(all, func(c v1.NodeCondition) bool { return c.Type == own.kind })
		if i < 0 {
			i, all = len(all), append(all, v1.NodeCondition{Type: own.kind})
		}
		if all[i].Status != status {
			all[i].LastTransitionTime = apiTime(now)
		}
		all[i].Status, all[i].Reason, all[i].Message = status, text.reason, text.message
	}
	return all
}

// notReadyReasons returns a message for each reason why the node is not Ready.
func notReadyReasons(local localState, wasReady bool) []string {
	var reasons []string
	switch r := local.runtime; {
	case r.down, !r.seen && !wasReady:
		reasons = append(reasons, "container runtime is down: "+cmp.Or(errorText(r.failure), "it has not answered yet"))
	case !r.seen:
		// Keelson has restarted on a Ready node. The node stays Ready during the runtime's grace period.
	default:
		for _, err := range []error{r.notReady, r.network} {
			if err != nil {
				reasons = append(reasons, err.Error())
			}
		}
	}
	if local.shuttingDown {
		reasons = append(reasons, "node is shutting down")
	}
	if local.awaitProxy && !wasReady {
		reasons = append(reasons, "waiting for the proxy to install the Service rules")
	}
	return reasons
}

// readyThisBoot reports whether the Node is Ready, and that condition was written since the last reboot.
func readyThisBoot(node *v1.Node, m machineInfo) bool {
	return node.Status.NodeInfo.BootID == m.bootID && Condition(node, v1.NodeReady).Status == v1.ConditionTrue
}

// Condition returns the Node's condition of a type, or the zero value.
func Condition(node *v1.Node, kind v1.NodeConditionType) v1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.NodeCondition{}
}

// stampHeartbeat sets lastHeartbeatTime on the kubelet's own conditions.
func stampHeartbeat(node *v1.Node, now time.Time) {
	for i, condition := range node.Status.Conditions {
		if slices.ContainsFunc(ownConditions(), func(own ownCondition) bool { return own.kind == condition.Type }) {
			node.Status.Conditions[i].LastHeartbeatTime = apiTime(now)
		}
	}
}

// apiTime truncates a time to seconds, as the API server does.
func apiTime(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }
