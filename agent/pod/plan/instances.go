package plan

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

// The reason and exit code of a container whose exit was not observed.
const (
	LostReason   = "ContainerStatusUnknown"
	LostExitCode = 137
)

// Sandbox returns the sandbox that containers run in, or nil if a new one is needed.
func (s *State) Sandbox() *cri.Sandbox {
	if len(s.Runtime.Sandboxes) == 0 || s.busy(RunSandbox) {
		return nil
	}
	newest := s.Runtime.Sandboxes[0]
	if !newest.Ready || !s.Pod.Spec.HostNetwork && len(newest.IPs) == 0 {
		return nil
	}
	return newest
}

// Used reports whether a container has been started in a sandbox, as far as the runtime still shows.
func (s *State) Used(sandbox *cri.Sandbox) bool {
	return slices.ContainsFunc(s.Runtime.Containers, func(c *cri.Container) bool {
		return c.SandboxID == sandbox.ID && c.State != rt.ContainerState_CONTAINER_CREATED
	})
}

// Instances returns the instances of a container, newest first. One counts once its start has ended, postStart
// hook included. The newest may be one that the runtime has lost, rebuilt from the last status.
func (s *State) Instances(name string) []*cri.Container {
	var instances []*cri.Container
	for _, c := range s.Runtime.Containers {
		if s.startEnded(c, name) && (len(instances) > 0 || !s.interrupted(c)) {
			instances = append(instances, c)
		}
	}
	if latest := s.Latest(name); latest != nil && (len(instances) == 0 || instances[0] != latest) {
		instances = slices.Insert(instances, 0, latest)
	}
	return instances
}

// Latest returns the newest of a container's Instances, or nil.
func (s *State) Latest(name string) *cri.Container {
	var found *cri.Container
	for _, c := range s.Runtime.Containers {
		if c.Name == name && s.startLost(c) {
			found = lostInstance(c)
			break
		} else if s.startEnded(c, name) && !s.interrupted(c) {
			found = c
			break
		}
	}
	if last := s.LastStatus(name); last != nil && last.ContainerID != "" && (found == nil || found.RestartCount < last.RestartCount || reportedLost(last, found) && s.RunsAtMostOnce(name)) {
		return s.instanceFromStatus(last)
	}
	return found
}

// startEnded reports whether c is an instance of the named container, and is past its start.
func (s *State) startEnded(c *cri.Container, name string) bool {
	return c.Name == name && c.State != rt.ContainerState_CONTAINER_CREATED && !s.starting(c)
}

func (s *State) starting(c *cri.Container) bool {
	start, running := s.Running[Key{Start, c.Name}]
	return running && uint32(c.RestartCount) >= start.Attempt || s.postStartPending(c)
}

// postStartPending reports whether an instance runs and its postStart hook has not ended.
func (s *State) postStartPending(c *cri.Container) bool {
	return c.Running() && s.Local[c.ID].PostStartPending
}

// interrupted reports whether an instance failed to start only because the call was interrupted, as when the agent
// died during StartContainer. Such an instance is replaced and does not count as a restart.
func (s *State) interrupted(c *cri.Container) bool {
	if !c.Exited() || c.Reason != "StartError" || s.Local[c.ID].StartRefused {
		return false
	}
	if s.RunsAtMostOnce(c.Name) && mayHaveRun(c) {
		return false
	}
	last := s.LastStatus(c.Name)
	return last == nil || RuntimeID(last.ContainerID) != c.ID
}

// Instance finds an instance by its ID, or returns nil.
func Instance(pod cri.Pod, id string) *cri.Container {
	if i := slices.IndexFunc(pod.Containers, func(c *cri.Container) bool { return c.ID == id }); i >= 0 {
		return pod.Containers[i]
	}
	return nil
}

// LastStatus returns what the last published status said of a container, or nil.
func (s *State) LastStatus(name string) *v1.ContainerStatus {
	return ContainerStatus(&s.Last, name)
}

// ContainerStatus finds a container in a pod's status, or returns nil.
func ContainerStatus(status *v1.PodStatus, name string) *v1.ContainerStatus {
	for _, list := range [][]v1.ContainerStatus{status.ContainerStatuses, status.InitContainerStatuses, status.EphemeralContainerStatuses} {
		for i := range list {
			if list[i].Name == name {
				return &list[i]
			}
		}
	}
	return nil
}

// RuntimeID strips the runtime's name from a container ID in a status.
func RuntimeID(statusID string) string {
	_, id, _ := strings.Cut(statusID, "://")
	return id
}

// instanceFromStatus rebuilds a container's newest instance, as exited, from its last status.
func (s *State) instanceFromStatus(last *v1.ContainerStatus) *cri.Container {
	end := last.State.Terminated
	if previous := last.LastTerminationState.Terminated; last.State.Waiting != nil && previous != nil && previous.ContainerID == last.ContainerID {
		end = previous
	}
	if end == nil {
		end = &v1.ContainerStateTerminated{
			Reason: LostReason, ExitCode: LostExitCode,
			Message: "The container was running, and the runtime no longer has it",
		}
		if last.State.Running != nil {
			end.StartedAt = last.State.Running.StartedAt
		}
	}
	instance := &cri.Container{
		ID: RuntimeID(last.ContainerID), Name: last.Name, State: rt.ContainerState_CONTAINER_EXITED,
		Image: last.Image, ImageRef: last.ImageID,
		StartedAt: end.StartedAt.Time, FinishedAt: end.FinishedAt.Time,
		ExitCode: end.ExitCode, Reason: end.Reason, Message: end.Message,
	}
	instance.RestartCount = last.RestartCount
	// The status keeps whole seconds, so this errs toward an earlier sandbox, and
	// so toward running init containers again.
	if sandbox := s.Sandbox(); sandbox != nil && instance.StartedAt.After(sandbox.CreatedAt) && !s.mayBeRemovedForRestart(instance.ID) {
		instance.SandboxID = sandbox.ID
	}
	return instance
}

// ranIn reports whether a container's newest instance belongs to the sandbox.
func (s *State) ranIn(sandbox *cri.Sandbox, name string) bool {
	instance := s.Latest(name)
	return instance != nil && sandbox != nil && instance.SandboxID == sandbox.ID
}

// Started reports whether an instance is running, and past its postStart hook and startup probe.
func (s *State) Started(instance *cri.Container) bool {
	return instance.Running() && s.Local[instance.ID].PostStartError == "" && s.Local[instance.ID].Started
}
