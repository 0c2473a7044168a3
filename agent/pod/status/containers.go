package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/podspec"
)

// messageBudget is the most bytes that a pod's termination messages take together.
const messageBudget = 12 * 1024

func setContainers(status *v1.PodStatus, s *plan.State, context Context, ending bool) {
	// A container has its turn once the init containers before it are done.
	itsTurn := true
	for c, role := range podspec.Containers(s.Pod) {
		described := describe(s, context, c, role)
		if run := s.Latest(c.Name); !ending && (run == nil || run.Exited() && s.Restarts(run, role)) {
			explainWait(&described, s, c, run, itsTurn || run != nil || role == podspec.Ephemeral)
		}
		switch role {
		case podspec.App:
			status.ContainerStatuses = append(status.ContainerStatuses, described)
		case podspec.Ephemeral:
			status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses, described)
		default:
			status.InitContainerStatuses = append(status.InitContainerStatuses, described)
			itsTurn = itsTurn && initDone(&described, role)
		}
	}
	byName := func(a, b v1.ContainerStatus) int { return cmp.Compare(a.Name, b.Name) }
	slices.SortFunc(status.ContainerStatuses, byName)
	slices.SortFunc(status.EphemeralContainerStatuses, byName)
}

func initDone(status *v1.ContainerStatus, role podspec.Role) bool {
	if role == podspec.Sidecar {
		return *status.Started
	}
	return status.Ready
}

// describe says what a container's runs have done.
func describe(s *plan.State, context Context, c *v1.Container, role podspec.Role) v1.ContainerStatus {
	status := v1.ContainerStatus{Name: c.Name, Image: c.Image, VolumeMounts: mounts(c, context)}
	status.State.Waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	if len(s.Pod.Spec.InitContainers) > 0 {
		status.State.Waiting.Reason = "PodInitializing"
	}
	if role != podspec.Ephemeral {
		status.Started = new(false)
	}
	runs := s.Runs(c.Name)
	if len(runs) == 0 {
		return status
	}

	run, note := runs[0], s.Notes[runs[0].ID]
	status.ContainerID = context.Runtime + "://" + run.ID
	status.Image, status.ImageID, status.RestartCount = run.Image, run.ImageRef, run.RestartCount
	status.AllocatedResources = c.Resources.Requests
	status.Resources = &c.Resources
	if run.Running() {
		status.Resources = shownResources(s.Pod, c, s.Applied(c, run))
	}
	if user := run.User; user != nil {
		status.User = &v1.ContainerUser{Linux: &v1.LinuxContainerUser{UID: user.GetUid(), GID: user.GetGid(), SupplementalGroups: user.GetSupplementalGroups()}}
	}
	switch {
	case run.Exited():
		status.State = v1.ContainerState{Terminated: terminated(s, context, run)}
		status.Ready = role == podspec.Init && run.ExitCode == 0
	case !run.Running():
		status.State.Waiting = &v1.ContainerStateWaiting{Reason: plan.LostReason, Message: "The runtime does not know the state of the container"}
	case note.HookError != "":
		status.State.Waiting = &v1.ContainerStateWaiting{Reason: "PostStartHookError", Message: note.HookError}
	default:
		status.State = v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: stamp(run.StartedAt)}}
		if role != podspec.Ephemeral {
			status.Started = new(role == podspec.Init || note.Started)
			status.Ready = role != podspec.Init && note.Started && note.Ready && (note.KillOrder == nil || note.KillOrder.Serving)
		}
	}

	if len(runs) > 1 && runs[1].Exited() && runs[1].RestartCount == run.RestartCount-1 {
		status.LastTerminationState.Terminated = terminated(s, context, runs[1])
	} else {
		status.LastTerminationState.Terminated = rememberedEnd(s.LastStatus(c.Name), status.ContainerID)
	}
	return status
}

// rememberedEnd returns the end of the run before current, as the last status has it.
func rememberedEnd(last *v1.ContainerStatus, current string) *v1.ContainerStateTerminated {
	if last == nil {
		return nil
	}
	for _, end := range []*v1.ContainerStateTerminated{last.State.Terminated, last.LastTerminationState.Terminated} {
		if end != nil && end.ContainerID != current {
			return end
		}
	}
	return nil
}

// explainWait says why a container that is due to run does not.
func explainWait(status *v1.ContainerStatus, s *plan.State, c *v1.Container, run *cri.Container, itsTurn bool) {
	var waiting *v1.ContainerStateWaiting
	if _, backingOff := s.BackingOff(c, run); backingOff {
		waiting = &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: fmt.Sprintf(
			"back-off %s restarting failed container=%s pod=%s_%s(%s)", s.Delay(c, run), c.Name, s.Pod.Name, s.Pod.Namespace, s.Pod.UID)}
	} else if failure, failed := s.StartFailure(c.Name, c.Image); failed && itsTurn && s.Sandbox() != nil {
		waiting = &v1.ContainerStateWaiting{Reason: failure.Reason, Message: failure.Message}
	} else if obstacle := s.Obstacle(c.Name); run == nil {
		status.State.Waiting.Message = obstacle
	} else if last := s.LastStatus(c.Name); obstacle != "" {
		waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating", Message: obstacle}
	} else if last != nil && last.ContainerID == status.ContainerID && last.State.Waiting != nil {
		// The wait is over and the next run is on its way: no need to flicker.
		waiting = last.State.Waiting
	} else if s.Replaced(run) {
		// The API server holds an exit that the policy does not restart to be final.
		waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	}
	if waiting != nil {
		if run != nil {
			status.LastTerminationState = status.State
		}
		status.State = v1.ContainerState{Waiting: waiting}
	}
}

func terminated(s *plan.State, context Context, run *cri.Container) *v1.ContainerStateTerminated {
	spec := &s.Pod.Spec
	share := messageBudget / max(len(spec.InitContainers)+len(spec.Containers)+len(spec.EphemeralContainers), 1)
	return &v1.ContainerStateTerminated{
		ContainerID: context.Runtime + "://" + run.ID,
		ExitCode:    run.ExitCode,
		Reason:      run.Reason,
		Message:     strings.ToValidUTF8(run.Message[:min(len(run.Message), share)], "?"),
		StartedAt:   stamp(run.StartedAt),
		FinishedAt:  stamp(run.FinishedAt),
	}
}

func mounts(c *v1.Container, context Context) []v1.VolumeMountStatus {
	var statuses []v1.VolumeMountStatus
	for i := range c.VolumeMounts {
		mount := &c.VolumeMounts[i]
		status := v1.VolumeMountStatus{Name: mount.Name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly}
		if mount.ReadOnly {
			status.RecursiveReadOnly = new(v1.RecursiveReadOnlyDisabled)
			if context.RecursiveReadOnly(mount) {
				status.RecursiveReadOnly = new(v1.RecursiveReadOnlyEnabled)
			}
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// closeUnstarted ends the wait of the containers that were next when their pod
// ended, so that nobody takes them to have succeeded or to be still to come.
// Those behind an unfinished init container were never due, and stay as they are.
func closeUnstarted(status *v1.PodStatus, s *plan.State) {
	end := func(c *v1.ContainerStatus) {
		if c.State.Terminated == nil {
			c.State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
				Reason: plan.LostReason, ExitCode: plan.LostExitCode, Message: "The pod ended before the container was started",
			}}
		}
	}
	for i := range status.InitContainerStatuses {
		c := &status.InitContainerStatuses[i]
		if _, role := podspec.Container(s.Pod, c.Name); c.State.Terminated == nil || role == podspec.Init && !c.Ready {
			end(c)
			return
		}
	}
	for i := range status.ContainerStatuses {
		end(&status.ContainerStatuses[i])
	}
}
