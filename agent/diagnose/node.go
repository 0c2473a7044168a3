package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/eviction"
	"keelson/internal/diagnosis"
)

// explainNode takes the Node as it is known locally, and the outcome of a request to the API server.
func explainNode(node *v1.Node, statuses []eviction.SignalStatus, unreachable error, now time.Time) diagnosis.Report {
	c := &chain{diagnosis.Report{Kind: "Node", Name: node.Name, Status: "NotReady"}, now}
	for _, s := range statuses {
		for _, threshold := range s.Thresholds {
			c.Signals = append(c.Signals, diagnosis.Signal{
				Name: string(s.Signal), Unit: unitOf(s.Signal), Available: s.Available, Capacity: s.Capacity,
				Threshold: threshold.Level, Soft: threshold.GraceSeconds > 0, Headroom: threshold.Headroom, Next: s.Next,
			})
		}
	}
	// Ready comes first, then pressure, and then what others have added.
	order := []v1.NodeConditionType{v1.NodePIDPressure, v1.NodeDiskPressure, v1.NodeMemoryPressure, v1.NodeReady}
	conditions := slices.Clone(node.Status.Conditions)
	slices.SortStableFunc(conditions, func(a, b v1.NodeCondition) int { return slices.Index(order, b.Type) - slices.Index(order, a.Type) })
	for _, condition := range conditions {
		step := c.span(string(condition.Type), diagnosis.Done, condition.LastTransitionTime.Time, time.Time{}, fmt.Sprintf("%s: %s", condition.Status, condition.Message))
		problem := conditionProblem(condition, statuses)
		if problem != nil {
			step.State = diagnosis.Failed
		} else if condition.Type == v1.NodeReady {
			c.Status = "Ready"
		}
		c.add(step, problem)
	}
	if unreachable != nil {
		c.check("API server", unreachable.Error(), &diagnosis.Problem{
			Summary: "it cannot read its Node from the API server", Cause: unreachable.Error(),
			Remedy: "pods and Services stay as they are meanwhile; look at the control plane, the route to it, and this node's credentials",
		})
	}
	if node.Spec.Unschedulable {
		c.check("cordon", "", &diagnosis.Problem{Summary: "it is cordoned, so no new pod is scheduled here", Remedy: "kubectl uncordon " + node.Name})
	}
	return c.Report
}

func unitOf(signal eviction.Signal) string {
	switch name := string(signal); {
	case strings.HasSuffix(name, ".inodesFree"):
		return "inodes"
	case strings.HasPrefix(name, "pid."):
		return "processes"
	default:
		return "bytes"
	}
}

func conditionProblem(condition v1.NodeCondition, statuses []eviction.SignalStatus) *diagnosis.Problem {
	holds := condition.Status == v1.ConditionTrue
	pressure := func(of, remedy string, signals ...string) *diagnosis.Problem {
		problem := &diagnosis.Problem{
			Summary: "it is short of " + of, Remedy: remedy,
			Cause: "no threshold is crossed now; the condition lasts for evictionPressureTransitionPeriod",
		}
		for _, s := range statuses {
			crossed := slices.ContainsFunc(s.Thresholds, func(m eviction.ThresholdStatus) bool { return m.Headroom < 0 })
			if crossed && slices.ContainsFunc(signals, func(prefix string) bool { return strings.HasPrefix(string(s.Signal), prefix) }) {
				problem.Cause = s.String()
				break
			}
		}
		return problem
	}
	switch {
	case condition.Type == v1.NodeReady && !holds:
		return &diagnosis.Problem{Summary: "it takes no new pods", Cause: condition.Message, Remedy: firstHint(condition.Message,
			hint{`runtime is down`, "start the container runtime, or correct containerRuntimeEndpoint"},
			hint{`network`, "install a network add-on, or mend its file in /etc/cni/net.d"},
			hint{`proxy`, "Keelson's log says what the proxy half waits for"})}
	case !holds:
		return nil
	case condition.Type == v1.NodeMemoryPressure:
		return pressure("memory", "move pods away, or give them memory limits", "memory", "allocatableMemory")
	case condition.Type == v1.NodeDiskPressure:
		return pressure("disk space or inodes", "free space on that file system; Keelson has already removed what images and dead containers it can", "nodefs", "imagefs", "containerfs")
	case condition.Type == v1.NodePIDPressure:
		return pressure("process IDs", "set podPidsLimit, and look for a pod that leaks processes", "pid")
	case condition.Type == v1.NodeNetworkUnavailable:
		return &diagnosis.Problem{Summary: "its pod network is not set up", Cause: condition.Message, Remedy: "look at the network add-on, or the cloud's route controller"}
	}
	return nil
}
