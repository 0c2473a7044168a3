package plan

import (
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/internal/podspec"
)

const (
	// startOutcomeTimeout is how long the runtime may take to show the outcome of an interrupted start.
	startOutcomeTimeout = 5 * time.Second
	lostStartMessage    = "The runtime lost track of the container's start. It may have run, so it is not started again"
)

// RunsAtMostOnce reports whether a container must not get a second process, even if the fate of the first is unknown.
// An exit that was not observed has LostExitCode, for a container's rules too.
func (s *State) RunsAtMostOnce(name string) bool {
	return !podspec.RestartsAfter(s.Pod, name, LostExitCode)
}

// mayHaveRun is true of a failed start, unless containerd says that it gave up before the process began.
func mayHaveRun(c *cri.Container) bool {
	return !strings.HasPrefix(c.Message, "failed to create containerd task") && !strings.HasPrefix(c.Message, "failed to wait for containerd task")
}

// startInDoubt reports whether an instance in the state CREATED may have run and must not run again, and until
// when the runtime may still report its outcome.
func (s *State) startInDoubt(c *cri.Container) (until time.Time, inDoubt bool) {
	since := s.Local[c.ID].StartSeen
	return since.Add(startOutcomeTimeout), c.State == rt.ContainerState_CONTAINER_CREATED && !since.IsZero() && !s.starting(c) && s.RunsAtMostOnce(c.Name)
}

// startLost reports whether a start has been in doubt for so long that the instance counts as failed.
func (s *State) startLost(c *cri.Container) bool {
	until, inDoubt := s.startInDoubt(c)
	return inDoubt && !s.Now.Before(until)
}

func lostInstance(c *cri.Container) *cri.Container {
	instance := *c
	instance.State, instance.FinishedAt = rt.ContainerState_CONTAINER_EXITED, c.CreatedAt
	instance.Reason, instance.ExitCode, instance.Message = LostReason, LostExitCode, lostStartMessage
	return &instance
}

// reportedLost reports whether a status has declared an instance lost. That is final, even if the runtime lists it later.
func reportedLost(last *v1.ContainerStatus, instance *cri.Container) bool {
	return isEndOf(last.State.Terminated, instance) && last.State.Terminated.Reason == LostReason
}
