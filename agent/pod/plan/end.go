package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/internal/podspec"
)

// An Ending says that a pod starts nothing more, and what becomes of it.
type Ending struct {
	// Phase is the one to report once the containers have stopped.
	Phase           v1.PodPhase
	Reason, Message string
}

// Ending returns how a pod ends, or nil while it lives.
func (s *State) Ending() *Ending {
	if podspec.IsTerminal(s.Last.Phase) {
		return &Ending{s.Last.Phase, s.Last.Reason, s.Last.Message}
	}
	if s.Eviction != nil {
		return &Ending{v1.PodFailed, s.Eviction.Reason, s.Eviction.Message}
	}
	finishedAt, finished := s.finished()
	// A pod that finished in time is not late, however late that is noticed.
	if deadline, has := s.deadline(); has && !s.Now.Before(deadline) && (!finished || !finishedAt.Before(deadline)) {
		return &Ending{v1.PodFailed, "DeadlineExceeded", "Pod was active on the node longer than the specified deadline"}
	}
	if !finished && !s.Gone && s.Pod.DeletionTimestamp == nil {
		return nil
	}
	for i := range s.Pod.Spec.Containers {
		if run := s.Latest(s.Pod.Spec.Containers[i].Name); !run.Exited() || run.ExitCode != 0 {
			return &Ending{Phase: v1.PodFailed}
		}
	}
	return &Ending{Phase: v1.PodSucceeded}
}

// deadline returns when the pod's activeDeadlineSeconds run out.
func (s *State) deadline() (time.Time, bool) {
	if s.Pod.Spec.ActiveDeadlineSeconds == nil || s.Last.StartTime == nil {
		return time.Time{}, false
	}
	return s.Last.StartTime.Add(seconds(*s.Pod.Spec.ActiveDeadlineSeconds)), true
}

// finished reports whether the pod has run its course, and when.
func (s *State) finished() (at time.Time, finished bool) {
	appsDone, anyRan := true, false
	for c, role := range podspec.Containers(s.Pod) {
		run := s.Latest(c.Name)
		over := run.Exited() && !s.Restarts(run, role)
		anyRan = anyRan || run != nil
		switch {
		case role == podspec.Init && over && run.ExitCode != 0:
			return run.FinishedAt, true
		case role == podspec.App && !over:
			appsDone = false
		case role == podspec.App && run.FinishedAt.After(at):
			at = run.FinishedAt
		}
	}
	if appsDone {
		return at, true
	}
	// A new sandbox would run containers a second time.
	return s.Now, anyRan && s.Pod.Spec.RestartPolicy == v1.RestartPolicyNever && s.Sandbox() == nil
}

// Stopped reports whether no container runs, and none is about to.
func (s *State) Stopped() bool {
	return !s.busy(Start) && !slices.ContainsFunc(s.Runtime.Containers, (*cri.Container).Alive)
}

// end takes a pod down: containers, then sandboxes, then volumes and cgroup. Its
// logs stay until its source no longer has it, unless it was evicted or the disk is short.
func (p *planner) end() {
	// Tokens must stay valid through a long grace period.
	if p.VolumesDue && p.Admitted && !p.Gone && len(p.alive()) > 0 {
		p.do(Action{Kind: Mount})
	}
	if _, stopped := p.stopOldSandboxes(nil, false); !stopped || p.busy(SetCgroup, Mount, Assign, Pull) {
		return
	}
	switch {
	case !p.Released:
		p.do(Action{Kind: Release})
	case p.Gone && !p.Purged:
		p.do(Action{Kind: Purge})
	case !p.Gone && (p.DiskWanted || p.Pod.Status.Reason == "Evicted"):
		// The API says that it was evicted, so its containers are no longer the record of that.
		for _, run := range p.Runtime.Containers {
			p.do(Action{Kind: RemoveContainer, Container: run.Name, ID: run.ID})
		}
	}
}
