package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

const (
	initialBackOff = 10 * time.Second
	// backOffResetAfter is how long an instance must run for its container's back-off to be reset.
	backOffResetAfter = 10 * time.Minute
)

// ShouldRestart reports whether an exited instance is followed by another, unless the pod terminates.
func (s *State) ShouldRestart(instance *cri.Container, role podspec.Role) bool {
	return s.restartsAlone(instance, role) || s.Superseded(instance)
}

// restartsAlone is ShouldRestart for a pod that is not RestartingAll.
func (s *State) restartsAlone(instance *cri.Container, role podspec.Role) bool {
	if role != podspec.Ephemeral && s.RestartForced(instance) || s.removedForRestart(instance) {
		return true
	}
	return podspec.RestartsAfter(s.Pod, instance.Name, instance.ExitCode)
}

// mayForceRestart reports whether a container that the node stops may run again whatever its exit code. If not,
// its rules may still restart it.
func (s *State) mayForceRestart(name string) bool {
	return podspec.RestartPolicy(s.Pod, name) != v1.RestartPolicyNever
}

// RestartForced reports whether an instance is followed by another whatever its exit code: the node stopped it to
// restart it, the next one runs already, or the last status showed the container waiting for a restart.
func (s *State) RestartForced(instance *cri.Container) bool {
	if order := s.Local[instance.ID].KillOrder; order != nil && order.ForceRestart {
		return true
	}
	if slices.ContainsFunc(s.Runtime.Containers, func(next *cri.Container) bool { return next.Name == instance.Name && s.postStartPending(next) }) {
		return true
	}
	last := s.LastStatus(instance.Name)
	return last != nil && last.State.Waiting != nil && isEndOf(last.LastTerminationState.Terminated, instance)
}

// ChangingImage reports whether a container is being replaced for a change of its image.
func (s *State) ChangingImage() bool {
	for c := range podspec.Containers(s.Pod) {
		if instance := s.Latest(c.Name); instance != nil && s.Local[instance.ID].KillOrder != nil && instance.Hash != spec.Hash(c) {
			return true
		}
	}
	return false
}

// BackOff returns how long after an instance's exit the next may start. The first restart is immediate, as is one
// with a new image or after backOffResetAfter.
func (s *State) BackOff(c *v1.Container, instance *cri.Container) time.Duration {
	if s.Superseded(instance) {
		return s.restartAllBackOff(instance)
	}
	if s.BackOffs[c.Name] == 0 || instance.Hash != spec.Hash(c) || resetsBackOff(instance) {
		return 0
	}
	return s.BackOffs[c.Name]
}

func resetsBackOff(instance *cri.Container) bool {
	return !instance.StartedAt.IsZero() && instance.FinishedAt.Sub(instance.StartedAt) > backOffResetAfter
}

// nextBackOff returns the back-off that follows a restart after delay.
func nextBackOff(delay, limit time.Duration) time.Duration {
	return min(max(2*delay, initialBackOff), limit)
}

// BackOffAfterStart returns the back-off that a container has once its next instance has started.
func (s *State) BackOffAfterStart(c *v1.Container) time.Duration {
	if previous := s.Latest(c.Name); previous != nil && !s.Superseded(previous) {
		return nextBackOff(s.BackOff(c, previous), s.MaxBackOff)
	}
	return 0
}

// BackingOff reports whether a container is in its restart back-off, and until when.
func (s *State) BackingOff(c *v1.Container, instance *cri.Container) (time.Time, bool) {
	if !instance.Exited() {
		return time.Time{}, false
	}
	delay := s.BackOff(c, instance)
	until := instance.FinishedAt.Add(delay)
	// A wait longer than the delay itself means that the clock has stepped back.
	return until, until.After(s.Now) && until.Sub(s.Now) <= delay
}

// RecoverBackOff derives, after a restart of the agent, the back-off that follows a container's newest instance.
// The pause between its last two instances shows the back-off before that.
func (s *State) RecoverBackOff(name string) time.Duration {
	instances := s.Instances(name)
	if len(instances) < 2 || !instances[1].Exited() {
		return 0
	}
	instance, before := instances[0], instances[1]
	delay := nextBackOff(0, s.MaxBackOff)
	if instance.Hash != before.Hash || resetsBackOff(before) {
		return delay
	}
	// The pause may have had another cause too, but each restart doubles the back-off at most once.
	pause := instance.CreatedAt.Sub(before.FinishedAt)
	for restarts := int32(1); restarts < instance.RestartCount && delay <= pause && delay < s.MaxBackOff; restarts++ {
		delay = nextBackOff(delay, s.MaxBackOff)
	}
	return delay
}
