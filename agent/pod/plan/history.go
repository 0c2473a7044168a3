package plan

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

// What is reported of a container whose end nobody saw.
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

// Runs returns the runs of a container, newest first. A run counts once its start
// has ended, postStart hook included. The newest may be one that the runtime has
// lost, and that only the last status remembers.
func (s *State) Runs(name string) []*cri.Container {
	var runs []*cri.Container
	for _, c := range s.Runtime.Containers {
		if s.tried(c, name) && (len(runs) > 0 || !s.interrupted(c)) {
			runs = append(runs, c)
		}
	}
	if latest := s.Latest(name); latest != nil && (len(runs) == 0 || runs[0] != latest) {
		runs = slices.Insert(runs, 0, latest)
	}
	return runs
}

// Latest returns the newest run of a container, or nil.
func (s *State) Latest(name string) *cri.Container {
	var held *cri.Container
	for _, c := range s.Runtime.Containers {
		if c.Name == name && s.startLost(c) {
			held = lostRun(c)
			break
		} else if s.tried(c, name) && !s.interrupted(c) {
			held = c
			break
		}
	}
	if last := s.LastStatus(name); last != nil && last.ContainerID != "" && (held == nil || held.RestartCount < last.RestartCount || reportedLost(last, held) && s.RunsOnce(name)) {
		return s.remembered(last)
	}
	return held
}

// tried reports whether c is a container of that name whose start has ended.
func (s *State) tried(c *cri.Container, name string) bool {
	return c.Name == name && c.State != rt.ContainerState_CONTAINER_CREATED && !s.starting(c)
}

func (s *State) starting(c *cri.Container) bool {
	step, running := s.Running[Key{Start, c.Name}]
	return running && uint32(c.RestartCount) >= step.Attempt || s.hookDue(c)
}

// hookDue reports whether a container runs, and has yet to get through its postStart hook.
func (s *State) hookDue(c *cri.Container) bool { return c.Running() && s.Notes[c.ID].HookDue }

// interrupted reports whether a container failed to start with no verdict from
// the runtime, as when the caller died mid-call. That counts as no run.
func (s *State) interrupted(c *cri.Container) bool {
	if !c.Exited() || c.Reason != "StartError" || s.Notes[c.ID].StartRefused {
		return false
	}
	if s.RunsOnce(c.Name) && mayHaveRun(c) {
		return false
	}
	last := s.LastStatus(c.Name)
	return last == nil || RuntimeID(last.ContainerID) != c.ID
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

// remembered rebuilds a container's newest run, as ended, from its last status.
func (s *State) remembered(last *v1.ContainerStatus) *cri.Container {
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
	run := &cri.Container{
		ID: RuntimeID(last.ContainerID), Name: last.Name, State: rt.ContainerState_CONTAINER_EXITED,
		Image: last.Image, ImageRef: last.ImageID,
		StartedAt: end.StartedAt.Time, FinishedAt: end.FinishedAt.Time,
		ExitCode: end.ExitCode, Reason: end.Reason, Message: end.Message,
	}
	run.RestartCount = last.RestartCount
	// The status keeps whole seconds, so this errs toward an earlier sandbox, and
	// so toward running init containers again.
	if sandbox := s.Sandbox(); sandbox != nil && run.StartedAt.After(sandbox.CreatedAt) {
		run.SandboxID = sandbox.ID
	}
	return run
}

// ranIn reports whether a container's newest run was in the sandbox.
func (s *State) ranIn(sandbox *cri.Sandbox, name string) bool {
	run := s.Latest(name)
	return run != nil && sandbox != nil && run.SandboxID == sandbox.ID
}

// Started reports whether a run is up, and past its postStart hook and startup probe.
func (s *State) Started(run *cri.Container) bool {
	return run.Running() && s.Notes[run.ID].HookError == "" && s.Notes[run.ID].Started
}
