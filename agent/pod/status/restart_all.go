package status

import (
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

func allRestarting(s *plan.State, phase v1.PodPhase) v1.PodCondition {
	switch {
	case phase == v1.PodSucceeded:
		return condition(v1.AllContainersRestarting, false, "PodCompleted", "")
	case phase == v1.PodFailed:
		return condition(v1.AllContainersRestarting, false, "PodFailed", "")
	case s.RestartingAll():
		return condition(v1.AllContainersRestarting, true, "RestartAllContainersStarted", "container exited with restart policy rule")
	}
	return condition(v1.AllContainersRestarting, false, "", "")
}

// supersededWaiting returns the state of a container that waits only for the restart of all containers to reach it.
func supersededWaiting(s *plan.State) *v1.ContainerStateWaiting {
	if s.RestartingAll() {
		return &v1.ContainerStateWaiting{Reason: plan.RestartingAllReason, Message: "A container exited with a code whose rule restarts all containers"}
	}
	return notYetCreated(s.Pod)
}

// setSuperseded completes the status of a container that is to run again with all the others.
func setSuperseded(status *v1.ContainerStatus, s *plan.State) {
	status.Ready = false
	// Stock, if it takes over, fails the pod for an exit that has neither this reason nor a rule to restart it.
	if end := status.LastTerminationState.Terminated; status.State.Waiting != nil && end != nil && !podspec.RestartsAllAfter(s.Pod, status.Name, end.ExitCode) {
		renamed := *end
		renamed.Reason = plan.RestartingAllReason
		status.LastTerminationState.Terminated = &renamed
	}
}
