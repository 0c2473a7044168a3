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
	firstDelay = 10 * time.Second
	// stableRun is how long a container must last for its back-off to be forgotten.
	stableRun = 10 * time.Minute
)

// Restarts reports whether a container that has exited runs again, while its pod lives.
func (s *State) Restarts(run *cri.Container, role podspec.Role) bool {
	policy := s.Pod.Spec.RestartPolicy
	switch {
	case role == podspec.Ephemeral:
		return false
	case role == podspec.Sidecar, s.Replaced(run):
		return true
	case policy == v1.RestartPolicyNever:
		return false
	case role == podspec.Init, policy == v1.RestartPolicyOnFailure:
		return run.ExitCode != 0
	default:
		return true
	}
}

// Replaced reports whether a run is to be followed by another, whatever its exit
// code: the node stopped it for that, or has already said that another is due.
func (s *State) Replaced(run *cri.Container) bool {
	if sentence := s.Notes[run.ID].KillOrder; sentence != nil && sentence.Replace {
		return true
	}
	if slices.ContainsFunc(s.Runtime.Containers, func(next *cri.Container) bool { return next.Name == run.Name && s.hookDue(next) }) {
		return true
	}
	last := s.LastStatus(run.Name)
	if last == nil || last.State.Waiting == nil || last.LastTerminationState.Terminated == nil {
		return false
	}
	return RuntimeID(last.LastTerminationState.Terminated.ContainerID) == run.ID
}

// Upgrading reports whether a container is being replaced for a change of its image.
func (s *State) Upgrading() bool {
	for c := range podspec.Containers(s.Pod) {
		if run := s.Latest(c.Name); run != nil && s.Notes[run.ID].KillOrder != nil && run.Hash != spec.Hash(c) {
			return true
		}
	}
	return false
}

// Delay returns how long after the end of a run the next one may start. The first
// restart is immediate, as is one with a new image or after a long run.
func (s *State) Delay(c *v1.Container, run *cri.Container) time.Duration {
	if s.Delays[c.Name] == 0 || run.Hash != spec.Hash(c) || !run.StartedAt.IsZero() && run.FinishedAt.Sub(run.StartedAt) > stableRun {
		return 0
	}
	return s.Delays[c.Name]
}

// NextDelay returns the back-off that follows a restart after delay.
func NextDelay(delay, limit time.Duration) time.Duration {
	return min(max(2*delay, firstDelay), limit)
}

// BackingOff reports whether a container waits out its back-off, and until when.
func (s *State) BackingOff(c *v1.Container, run *cri.Container) (time.Time, bool) {
	if !run.Exited() {
		return time.Time{}, false
	}
	delay := s.Delay(c, run)
	until := run.FinishedAt.Add(delay)
	// A wait longer than the delay itself means that the clock has stepped back.
	return until, until.After(s.Now) && until.Sub(s.Now) <= delay
}

// RetryDelay returns the pause after an action has failed count times in a row.
func RetryDelay(count int) time.Duration {
	return min(250*time.Millisecond<<min(count-1, 8), 15*time.Second)
}

// RecalledDelay works out, for an agent that has just started, the back-off that follows a
// container's newest run. The pause between its last two runs shows the back-off before.
func (s *State) RecalledDelay(name string) time.Duration {
	runs := s.Runs(name)
	if len(runs) < 2 || !runs[1].Exited() {
		return 0
	}
	run, before := runs[0], runs[1]
	delay := NextDelay(0, s.MaxDelay)
	if run.Hash != before.Hash || !before.StartedAt.IsZero() && before.FinishedAt.Sub(before.StartedAt) > stableRun {
		return delay
	}
	// The pause may have had another cause too, but each restart doubles the back-off at most once.
	pause := run.CreatedAt.Sub(before.FinishedAt)
	for restarts := int32(1); restarts < run.RestartCount && delay <= pause && delay < s.MaxDelay; restarts++ {
		delay = NextDelay(delay, s.MaxDelay)
	}
	return delay
}
