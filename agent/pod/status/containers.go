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

// maxPodMessageBytes is the most bytes that a pod's termination messages take together.
const maxPodMessageBytes = 12 * 1024

// initGone begins with stock's words.
const initGone = "Unable to get init container status: the runtime no longer has the container. "

func setContainers(status *v1.PodStatus, s *plan.State, context Context, termination bool) {
	// A container is due to start once the init containers before it are done.
	due := true
	passed := 0
	if len(s.Pod.Spec.InitContainers) > 0 && !s.RestartingAll() {
		passed = s.PassedInits()
	}
	for c, role := range podspec.Containers(s.Pod) {
		reported := containerStatus(s, context, c, role)
		switch instance := s.Latest(c.Name); {
		case role == podspec.Init && instance == nil && completedUnseen(s, c.Name, len(status.InitContainerStatuses) < passed, termination):
			reported.Ready, reported.State = true, v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
				Reason: "Completed", Message: initGone + "A later container has run, so it has succeeded",
			}}
		case role == podspec.Init && podspec.IsStatic(s.Pod) && reported.Ready && len(s.Runtime.Containers) > 0 &&
			!slices.ContainsFunc(s.Runtime.Containers, func(other *cri.Container) bool { return other.Name == c.Name }) &&
			!s.ShouldRestart(instance, role):
			// Only the mirror pod, which others can write, still says how it ended.
			end := reported.State.Terminated
			end.Message = cmp.Or(end.Message, initGone+"This is its last known end")
		case termination:
		case instance == nil || instance.Exited() && s.ShouldRestart(instance, role):
			setWaiting(&reported, s, c, instance, due || instance != nil || role == podspec.Ephemeral)
		}
		if !termination && s.Superseded(s.Latest(c.Name)) {
			setSuperseded(&reported, s)
		}
		switch role {
		case podspec.App:
			status.ContainerStatuses = append(status.ContainerStatuses, reported)
		case podspec.Ephemeral:
			status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses, reported)
		default:
			status.InitContainerStatuses = append(status.InitContainerStatuses, reported)
			due = due && initDone(&reported, role)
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

// containerStatus returns a container's status as its instances show it.
func containerStatus(s *plan.State, context Context, c *v1.Container, role podspec.Role) v1.ContainerStatus {
	status := v1.ContainerStatus{Name: c.Name, Image: c.Image, VolumeMounts: mounts(c, context)}
	status.State.Waiting = notYetCreated(s.Pod)
	if role != podspec.Ephemeral {
		status.Started = new(false)
	}
	instances := s.Instances(c.Name)
	if len(instances) == 0 {
		// Stock's status of a container that it has removed names no instance.
		if last := s.LastStatus(c.Name); last != nil {
			status.RestartCount, status.LastTerminationState = last.RestartCount, last.LastTerminationState
		}
		return status
	}

	instance, local := instances[0], s.Local[instances[0].ID]
	status.ContainerID = context.Runtime + "://" + instance.ID
	status.Image, status.ImageID, status.RestartCount = instance.Image, instance.ImageRef, instance.RestartCount
	status.AllocatedResources = c.Resources.Requests
	status.Resources = &c.Resources
	if instance.Running() {
		status.Resources = reportedResources(s.Pod, c, s.Actuated(c, instance))
	}
	if user := instance.User; user != nil {
		status.User = &v1.ContainerUser{Linux: &v1.LinuxContainerUser{UID: user.GetUid(), GID: user.GetGid(), SupplementalGroups: user.GetSupplementalGroups()}}
	}
	switch {
	case instance.Exited():
		status.State = v1.ContainerState{Terminated: terminated(s, context, instance)}
		status.Ready = role == podspec.Init && instance.ExitCode == 0
	case !instance.Running():
		status.State.Waiting = &v1.ContainerStateWaiting{Reason: plan.LostReason, Message: "The runtime does not know the state of the container"}
	case local.PostStartError != "":
		status.State.Waiting = &v1.ContainerStateWaiting{Reason: "PostStartHookError", Message: local.PostStartError}
	default:
		status.State = v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: apiTime(instance.StartedAt)}}
		if role != podspec.Ephemeral {
			status.Started = new(role == podspec.Init || local.Started)
			status.Ready = role != podspec.Init && local.Started && local.Ready && (local.KillOrder == nil || local.KillOrder.KeepReady)
		}
	}

	if len(instances) > 1 && instances[1].Exited() && instances[1].RestartCount == instance.RestartCount-1 {
		status.LastTerminationState.Terminated = terminated(s, context, instances[1])
	} else {
		status.LastTerminationState.Terminated = previousTermination(s.LastStatus(c.Name), status.ContainerID)
	}
	return status
}

func notYetCreated(pod *v1.Pod) *v1.ContainerStateWaiting {
	if len(pod.Spec.InitContainers) > 0 {
		return &v1.ContainerStateWaiting{Reason: "PodInitializing"}
	}
	return &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
}

// completedUnseen reports whether an init container with no instance has completed, as in a static pod whose dead
// containers were removed. The proof goes with the sandbox, so a pod that terminates keeps the last answer.
func completedUnseen(s *plan.State, name string, passed, termination bool) bool {
	last := s.LastStatus(name)
	return passed || termination && last != nil && last.Ready
}

// previousTermination returns, from the last status, how the instance before the current one terminated.
func previousTermination(last *v1.ContainerStatus, current string) *v1.ContainerStateTerminated {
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

// setWaiting sets the waiting reason of a container that should run and does not.
func setWaiting(status *v1.ContainerStatus, s *plan.State, c *v1.Container, instance *cri.Container, due bool) {
	var waiting *v1.ContainerStateWaiting
	if _, backingOff := s.BackingOff(c, instance); backingOff {
		waiting = &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: fmt.Sprintf(
			"back-off %s restarting failed container=%s pod=%s_%s(%s)", s.BackOff(c, instance), c.Name, s.Pod.Name, s.Pod.Namespace, s.Pod.UID)}
	} else if failure, failed := s.StartFailure(c.Name, c.Image); failed && due && s.Sandbox() != nil {
		waiting = &v1.ContainerStateWaiting{Reason: failure.Reason, Message: failure.Message}
	} else if message := s.WaitingMessage(c.Name); instance == nil {
		status.State.Waiting.Message = message
	} else if last := s.LastStatus(c.Name); message != "" {
		waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating", Message: message}
	} else if s.Superseded(instance) {
		waiting = supersededWaiting(s)
	} else if last != nil && last.ContainerID == status.ContainerID && last.State.Waiting != nil {
		// The next instance is about to start. Keep the last reason until then, so that the status does not flap.
		waiting = last.State.Waiting
	} else if _, role := podspec.Container(s.Pod, c.Name); s.RestartForced(instance) || role != podspec.Sidecar && c.RestartPolicy != nil {
		// The API server treats a terminated state as final if the restart policy would not restart it. That of 1.34
		// looks only at the pod's policy for an init container, and for a mirror pod while its gate is off.
		waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	}
	if waiting != nil {
		if instance != nil {
			status.LastTerminationState = status.State
		}
		status.State = v1.ContainerState{Waiting: waiting}
	}
}

func terminated(s *plan.State, context Context, instance *cri.Container) *v1.ContainerStateTerminated {
	spec := &s.Pod.Spec
	share := maxPodMessageBytes / max(len(spec.InitContainers)+len(spec.Containers)+len(spec.EphemeralContainers), 1)
	return &v1.ContainerStateTerminated{
		ContainerID: context.Runtime + "://" + instance.ID,
		ExitCode:    instance.ExitCode,
		Reason:      instance.Reason,
		Message:     strings.ToValidUTF8(instance.Message[:min(len(instance.Message), share)], "?"),
		StartedAt:   apiTime(instance.StartedAt),
		FinishedAt:  apiTime(instance.FinishedAt),
	}
}

func mounts(c *v1.Container, context Context) (statuses []v1.VolumeMountStatus) {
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

// terminateUnstarted marks as terminated the containers that were next to
// start when their pod ended, so that nobody takes them to have succeeded or
// to be pending. Those behind an unfinished init container stay as they are.
func terminateUnstarted(status *v1.PodStatus, s *plan.State) {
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
