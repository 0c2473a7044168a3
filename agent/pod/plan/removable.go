package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/internal/podspec"
)

// Removable returns the ended runs of a live pod that can go at no cost but their logs,
// even if the next agent has only the stored status to go by.
func (s *State) Removable(stored *v1.PodStatus) (runs []*cri.Container) {
	for _, run := range s.Runtime.Containers {
		status := ContainerStatus(stored, run.Name)
		if !run.Exited() || status == nil {
			continue
		}
		previous := status.LastTerminationState.Terminated
		replaced := status.RestartCount > run.RestartCount && previous != nil
		named := isEndOf(status.State.Terminated, run) || isEndOf(previous, run)
		if replaced || named && s.statusStandsFor(run, status) {
			runs = append(runs, run)
		}
	}
	return runs
}

func isEndOf(end *v1.ContainerStateTerminated, run *cri.Container) bool {
	return end != nil && RuntimeID(end.ContainerID) == run.ID
}

// statusStandsFor reports whether the pod goes on alike with a container's newest run known only from its status.
func (s *State) statusStandsFor(run *cri.Container, status *v1.ContainerStatus) bool {
	_, role := podspec.Container(s.Pod, run.Name)
	// The back-off is reckoned from the run, so it stays until its restart has been tried and has failed.
	if waiting := status.State.Waiting; s.Restarts(run, role) && (waiting == nil || waiting.Reason == "CrashLoopBackOff" || waiting.Reason == "ContainerCreating") {
		return false
	}
	sandbox := s.Sandbox()
	if sandbox == nil {
		return false
	}
	if role == podspec.Ephemeral || run.SandboxID != sandbox.ID || len(s.Pod.Spec.InitContainers) == 0 || run.StartedAt.Truncate(time.Second).After(sandbox.CreatedAt) {
		return true
	}
	// The status's whole seconds do not show that this run was in the sandbox. Another
	// container must show that the init containers up to here have had their turn.
	var later []string
	passed := false
	for c, other := range podspec.Containers(s.Pod) {
		if other == podspec.App && s.Latest(c.Name).Running() || passed && other != podspec.Ephemeral && role != podspec.App {
			later = append(later, c.Name)
		}
		passed = passed || c.Name == run.Name
	}
	return slices.ContainsFunc(later, func(name string) bool { return s.ranIn(sandbox, name) })
}
