package node

import (
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A wording is what one state of a condition says, and the reason of the event
// that announces it. Alerts match on stock's reasons, so they are kept.
type wording struct{ reason, message, event string }

// An ownCondition is one that the node writes. Others' are left alone.
type ownCondition struct {
	kind            v1.NodeConditionType
	ifTrue, ifFalse wording
}

func ownConditions() []ownCondition {
	return []ownCondition{
		{v1.NodeMemoryPressure,
			wording{"KubeletHasInsufficientMemory", "kubelet has insufficient memory available", "NodeHasInsufficientMemory"},
			wording{"KubeletHasSufficientMemory", "kubelet has sufficient memory available", "NodeHasSufficientMemory"}},
		{v1.NodeDiskPressure,
			wording{"KubeletHasDiskPressure", "kubelet has disk pressure", "NodeHasDiskPressure"},
			wording{"KubeletHasNoDiskPressure", "kubelet has no disk pressure", "NodeHasNoDiskPressure"}},
		{v1.NodePIDPressure,
			wording{"KubeletHasInsufficientPID", "kubelet has insufficient PID available", "NodeHasInsufficientPID"},
			wording{"KubeletHasSufficientPID", "kubelet has sufficient PID available", "NodeHasSufficientPID"}},
		{v1.NodeReady,
			wording{"KubeletReady", "kubelet is posting ready status", "NodeReady"},
			wording{"KubeletNotReady", "", "NodeNotReady"}},
	}
}

func (c ownCondition) say(holds bool) (v1.ConditionStatus, wording) {
	if holds {
		return v1.ConditionTrue, c.ifTrue
	}
	return v1.ConditionFalse, c.ifFalse
}

// conditions returns the Node's conditions with its own brought up to date. One
// that has not changed keeps its times.
func conditions(before *v1.Node, f facts, now time.Time) []v1.NodeCondition {
	all := slices.Clone(before.Status.Conditions)
	for _, own := range ownConditions() {
		status, words := own.say(f.pressure[own.kind])
		if own.kind != v1.NodeReady && f.pressure == nil {
			status, words = own.say(findCondition(before, own.kind).Status == v1.ConditionTrue)
		} else if own.kind == v1.NodeReady {
			obstacles := obstaclesToReady(f, readyThisBoot(before, f.machine))
			if status, words = own.say(len(obstacles) == 0); len(obstacles) > 0 {
				words.message = strings.Join(obstacles, "; ")
			}
			if f.networkNote != "" {
				words.message += "; " + f.networkNote
			}
		}
		i := slices.IndexFunc(all, func(c v1.NodeCondition) bool { return c.Type == own.kind })
		if i < 0 {
			i, all = len(all), append(all, v1.NodeCondition{Type: own.kind})
		}
		if all[i].Status != status {
			all[i].LastTransitionTime = apiTime(now)
		}
		all[i].Status, all[i].Reason, all[i].Message = status, words.reason, words.message
	}
	return all
}

// obstaclesToReady returns a sentence for each reason why the node is not Ready.
func obstaclesToReady(f facts, wasReady bool) []string {
	var obstacles []string
	switch r := f.runtime; {
	case r.down, !r.seen && !wasReady:
		obstacles = append(obstacles, "container runtime is down: "+r.silence())
	case !r.seen:
		// The agent has restarted on a Ready node, and the runtime has its grace period to answer.
	default:
		for _, err := range []error{r.notReady, r.network} {
			if err != nil {
				obstacles = append(obstacles, err.Error())
			}
		}
	}
	if f.shuttingDown {
		obstacles = append(obstacles, "node is shutting down")
	}
	if f.awaitProxy && !wasReady {
		obstacles = append(obstacles, "waiting for the proxy to install the Service rules")
	}
	return obstacles
}

// readyThisBoot tells a Ready node from one whose Ready dates from before a reboot.
func readyThisBoot(node *v1.Node, m machine) bool {
	return node.Status.NodeInfo.BootID == m.bootID && findCondition(node, v1.NodeReady).Status == v1.ConditionTrue
}

func findCondition(node *v1.Node, kind v1.NodeConditionType) v1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.NodeCondition{}
}

// stampHeartbeat marks the node's own conditions as just confirmed.
func stampHeartbeat(node *v1.Node, now time.Time) {
	for i, condition := range node.Status.Conditions {
		if slices.ContainsFunc(ownConditions(), func(own ownCondition) bool { return own.kind == condition.Type }) {
			node.Status.Conditions[i].LastHeartbeatTime = apiTime(now)
		}
	}
}

// apiTime returns a time as the API server will give it back.
func apiTime(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }
