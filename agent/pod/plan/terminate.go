package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/internal/podspec"
)

// A Termination says that a pod starts no more containers, and which final status it gets.
type Termination struct {
	// Phase is the one to report once the containers have stopped.
	Phase           v1.PodPhase
	Reason, Message string
}

// Termination returns nil unless the pod is terminating or has terminated.
func (s *State) Termination() *Termination {
	if podspec.IsTerminal(s.Last.Phase) {
		return &Termination{s.Last.Phase, s.Last.Reason, s.Last.Message}
	}
	if s.Eviction != nil {
		phase := v1.PodFailed
		// A pod that is meant to run to completion has not, whatever it answers to the signal.
		if s.Eviction.Preempted && s.Pod.Spec.RestartPolicy == v1.RestartPolicyAlways {
			phase = s.outcome(true)
		}
		return &Termination{phase, s.Eviction.Reason, s.Eviction.Message}
	}
	finishedAt, finished := s.finished()
	// A pod that finished before its deadline has met it, however late that is noticed.
	if deadline, has := s.deadline(); has && !s.Now.Before(deadline) && (!finished || !finishedAt.Before(deadline)) {
		return &Termination{v1.PodFailed, "DeadlineExceeded", "Pod was active on the node longer than the specified deadline"}
	}
	deleted := s.Gone || s.Pod.DeletionTimestamp != nil
	if !finished && !deleted {
		return nil
	}
	return &Termination{Phase: s.outcome(deleted)}
}

// FailsWithoutSandbox reports whether a pod that was running has lost its sandbox, and is now to fail with no other reason.
func (s *State) FailsWithoutSandbox() bool {
	t := s.Termination()
	return t != nil && *t == Termination{Phase: v1.PodFailed} && s.Last.Phase == v1.PodRunning && s.Sandbox() == nil && !s.Gone && s.Pod.DeletionTimestamp == nil
}

// outcome is the final phase by the app containers' exit codes. stopped is true if the pod was told to stop.
func (s *State) outcome(stopped bool) v1.PodPhase {
	for i := range s.Pod.Spec.Containers {
		// A container that should run again, and cannot for lack of a sandbox or an init container, has not succeeded.
		instance := s.Latest(s.Pod.Spec.Containers[i].Name)
		if !instance.Exited() || instance.ExitCode != 0 || !stopped && s.ShouldRestart(instance, podspec.App) || s.removedForRestart(instance) {
			return v1.PodFailed
		}
	}
	return v1.PodSucceeded
}

// deadline returns when the pod's activeDeadlineSeconds run out. A static pod's new start time does not postpone that.
func (s *State) deadline() (time.Time, bool) {
	if s.Pod.Spec.ActiveDeadlineSeconds == nil || s.Last.StartTime == nil {
		return time.Time{}, false
	}
	start := s.Last.StartTime.Time
	if created, known := s.FirstSandboxAt(); known && podspec.IsStatic(s.Pod) && created.Before(start) {
		start = created
	}
	return start.Add(seconds(*s.Pod.Spec.ActiveDeadlineSeconds)), true
}

// FirstSandboxAt returns when the oldest sandbox was created. containerd has no time for one whose set-up failed.
func (s *State) FirstSandboxAt() (at time.Time, known bool) {
	for _, sandbox := range slices.Backward(s.Runtime.Sandboxes) {
		if sandbox.CreatedAt.Unix() > 0 {
			return sandbox.CreatedAt, true
		}
	}
	return time.Time{}, false
}

// finished reports whether no container of the pod is left to run, and since when.
func (s *State) finished() (at time.Time, finished bool) {
	if s.RestartingAll() {
		return time.Time{}, false
	}
	return s.ranItsCourse()
}

// ranItsCourse is finished for a pod that is not RestartingAll.
func (s *State) ranItsCourse() (at time.Time, over bool) {
	appsDone, anyRan := true, false
	for c, role := range podspec.Containers(s.Pod) {
		instance := s.Latest(c.Name)
		over := instance.Exited() && !s.restartsAlone(instance, role)
		anyRan = anyRan || instance != nil && !s.removedForRestart(instance)
		switch {
		case role == podspec.Init && over && instance.ExitCode != 0 && !s.mayBeRemovedForRestart(instance.ID):
			return instance.FinishedAt, true
		case role == podspec.App && !over:
			appsDone = false
		case role == podspec.App && instance.FinishedAt.After(at):
			at = instance.FinishedAt
		}
	}
	if appsDone {
		return at, true
	}
	// A pod that has lost its sandbox, and may not have another, is finished too.
	return s.Now, anyRan && !podspec.RecreatesSandbox(s.Pod) && s.Sandbox() == nil
}

// Stopped reports whether no container runs, and none is about to.
func (s *State) Stopped() bool {
	return !s.busy(Start) && !slices.ContainsFunc(s.Runtime.Containers, (*cri.Container).Alive)
}

// terminate stops the containers, then the sandboxes, and then releases the volumes and the cgroup. The logs stay
// until the pod is gone from its source, unless it was evicted or the node is short of disk.
func (p *planner) terminate() {
	// Tokens must stay valid through a long grace period.
	if p.VolumesDue && p.Admitted && !p.Gone && len(p.alive()) > 0 {
		p.do(Action{Kind: Mount})
	}
	if _, stopped := p.stopOldSandboxes(nil, false); !stopped || p.busy(SetCgroup, Mount, AllocateDevices, Pull) {
		return
	}
	switch {
	case !p.Released:
		p.do(Action{Kind: Release})
	case p.Gone && !p.Purged:
		p.do(Action{Kind: Purge})
	case !p.Gone && (p.ReclaimDisk || p.Pod.Status.Reason == "Evicted"):
		// Once the API server has stored the eviction, the dead containers are not needed as a record of it.
		for _, instance := range p.Runtime.Containers {
			p.do(Action{Kind: RemoveContainer, Container: instance.Name, ID: instance.ID})
		}
	}
}
