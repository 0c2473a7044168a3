package plan

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/internal/podspec"
)

// Removable returns the exited instances of a live pod whose removal loses only their logs, even if the agent then
// restarts and has only the stored status.
func (s *State) Removable(stored *v1.PodStatus) (instances []*cri.Container) {
	for _, instance := range s.Runtime.Containers {
		status := ContainerStatus(stored, instance.Name)
		if !instance.Exited() || status == nil {
			continue
		}
		previous := status.LastTerminationState.Terminated
		replaced := status.RestartCount > instance.RestartCount && previous != nil
		named := isEndOf(status.State.Terminated, instance) || isEndOf(previous, instance)
		if replaced || named && s.statusSuffices(instance, status) {
			instances = append(instances, instance)
		}
	}
	return instances
}

func isEndOf(end *v1.ContainerStateTerminated, instance *cri.Container) bool {
	return end != nil && RuntimeID(end.ContainerID) == instance.ID
}

// statusSuffices reports whether the plan stays the same if a container's newest instance is known only from its status.
func (s *State) statusSuffices(instance *cri.Container, status *v1.ContainerStatus) bool {
	_, role := podspec.Container(s.Pod, instance.Name)
	// The back-off is computed from the instance, so it stays until its restart has been tried and has failed.
	if waiting := status.State.Waiting; s.ShouldRestart(instance, role) && (waiting == nil || waiting.Reason == "CrashLoopBackOff" || waiting.Reason == "ContainerCreating") {
		return false
	}
	sandbox := s.Sandbox()
	// In a pod that may restart all its containers, one without an instance would run again.
	if sandbox == nil || role != podspec.Ephemeral && podspec.MayRestartAll(s.Pod) {
		return false
	}
	if role == podspec.Ephemeral || instance.SandboxID != sandbox.ID || len(s.Pod.Spec.InitContainers) == 0 || instance.StartedAt.Truncate(time.Second).After(sandbox.CreatedAt) {
		return true
	}
	// The status has whole seconds, which do not prove that the instance ran in this sandbox. A later container
	// must prove that the init containers up to this one have completed.
	passed := false
	for c, other := range podspec.Containers(s.Pod) {
		later := other == podspec.App && s.Latest(c.Name).Running() || passed && other != podspec.Ephemeral && role != podspec.App
		if later && s.ranIn(sandbox, c.Name) {
			return true
		}
		passed = passed || c.Name == instance.Name
	}
	return false
}
