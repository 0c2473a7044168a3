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
	// startSettles is how long a start that was cut short may take to show its outcome.
	startSettles     = 5 * time.Second
	lostStartMessage = "The runtime lost track of the container's start. It may have run, so it is not started again"
)

// RunsOnce reports whether a container must not run a second time, whatever became of the first.
func (s *State) RunsOnce(name string) bool {
	_, role := podspec.Container(s.Pod, name)
	return role == podspec.Ephemeral || role != podspec.Sidecar && s.Pod.Spec.RestartPolicy == v1.RestartPolicyNever
}

// mayHaveRun is true of a failed start, unless containerd says that it gave up before the process began.
func mayHaveRun(c *cri.Container) bool {
	return !strings.HasPrefix(c.Message, "failed to create containerd task") && !strings.HasPrefix(c.Message, "failed to wait for containerd task")
}

// startInDoubt reports whether a container that is listed as created may have run and must
// not run again, and until when the runtime may yet say what became of it.
func (s *State) startInDoubt(c *cri.Container) (until time.Time, inDoubt bool) {
	since := s.Notes[c.ID].StartSeen
	return since.Add(startSettles), c.State == rt.ContainerState_CONTAINER_CREATED && !since.IsZero() && !s.starting(c) && s.RunsOnce(c.Name)
}

// startLost reports whether a start that is in doubt now counts as a failed run.
func (s *State) startLost(c *cri.Container) bool {
	until, inDoubt := s.startInDoubt(c)
	return inDoubt && !s.Now.Before(until)
}

func lostRun(c *cri.Container) *cri.Container {
	run := *c
	run.State, run.FinishedAt = rt.ContainerState_CONTAINER_EXITED, c.CreatedAt
	run.Reason, run.ExitCode, run.Message = LostReason, LostExitCode, lostStartMessage
	return &run
}

// reportedLost reports whether a status has given a run up. That is final, even if the run then turns up.
func reportedLost(last *v1.ContainerStatus, run *cri.Container) bool {
	end := last.State.Terminated
	return end != nil && end.Reason == LostReason && RuntimeID(end.ContainerID) == run.ID
}
