package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// supervise stops the containers of a live pod that must not go on as they are.
func (p *planner) supervise(sandbox *cri.Sandbox) {
	for _, run := range p.alive() {
		if run.SandboxID != sandbox.ID {
			continue
		}
		if sentence, found := p.fault(run); found {
			p.sentence(run, sentence)
		}
		p.stop(run, true)
	}
}

// fault finds the reason, if there is one, to stop a container of a live pod.
func (s *State) fault(run *cri.Container) (KillOrder, bool) {
	c, role := podspec.Container(s.Pod, run.Name)
	note := s.Notes[run.ID]
	mayRestart := s.Pod.Spec.RestartPolicy != v1.RestartPolicyNever && role != podspec.Ephemeral
	subject := "Container " + run.Name
	if role == podspec.Sidecar {
		subject = "Init container " + run.Name
	}
	sentence := KillOrder{Grace: s.grace()}
	switch {
	case c == nil:
		sentence.Cause = subject + " is not in the pod's spec"
	case run != s.Latest(run.Name):
		sentence.Cause = subject + " has a newer run"
	case !run.Running():
		sentence.Cause, sentence.Replace = subject+" is in an unknown state", mayRestart
	case note.HookError != "":
		sentence.Cause = "FailedPostStartHook"
	case role == podspec.Init && s.IsOutdated(run):
		// One that answered SIGTERM with exit code 0 would pass for having done its work.
		sentence.Cause, sentence.Kill = subject+": "+s.Outdated[run.Name].Cause+", will be restarted", true
	case role == podspec.Init || role == podspec.Ephemeral:
		return KillOrder{}, false
	case run.Hash != spec.Hash(c):
		sentence.Cause, sentence.Replace = subject+" definition changed", true
	case note.FailedProbe != "":
		sentence.Cause, sentence.Replace = fmt.Sprintf("%s failed %s probe", subject, note.FailedProbe), mayRestart
		probe := c.LivenessProbe
		if note.FailedProbe == "startup" {
			probe = c.StartupProbe
		}
		if probe != nil && probe.TerminationGracePeriodSeconds != nil {
			sentence.Grace = seconds(*probe.TerminationGracePeriodSeconds)
		}
	case s.resizeRestarts(c, run):
		sentence.Cause, sentence.Replace = subject+" resize requires restart", true
	case s.IsOutdated(run):
		sentence.Cause, sentence.Replace = subject+": "+s.Outdated[run.Name].Cause, true
	default:
		return KillOrder{}, false
	}
	if sentence.Replace {
		sentence.Cause += ", will be restarted"
	}
	return sentence, true
}

// IsOutdated reports whether a run cannot work any more, and another may take its place.
func (s *State) IsOutdated(run *cri.Container) bool {
	return run.StartedAt.Before(s.Outdated[run.Name].Before) && !s.RunsOnce(run.Name)
}

// grace returns the time that the pod's containers get to stop in.
func (s *State) grace() time.Duration {
	grace := seconds(*cmp.Or(s.Pod.DeletionGracePeriodSeconds, s.Pod.Spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds))))
	if s.Eviction != nil && s.Eviction.Grace != nil {
		return min(grace, *s.Eviction.Grace)
	}
	return grace
}

// seconds converts a count from a pod's spec, which may be too large for a Duration.
func seconds(count int64) time.Duration {
	const century = 100 * 365 * 24 * 60 * 60
	return time.Duration(min(count, century)) * time.Second
}

// sentence orders a container to stop. A later order can only bring the end closer.
func (p *planner) sentence(run *cri.Container, sentence KillOrder) {
	// Even a forced deletion leaves a preStop hook a moment to run in.
	sentence.By = p.Now.Add(max(sentence.Grace, time.Second))
	if sentence.Kill = sentence.Kill || p.Eviction != nil && p.Eviction.Grace != nil && *p.Eviction.Grace == 0; sentence.Kill {
		sentence.By = p.Now
	}
	earlier := p.Notes[run.ID].KillOrder
	sentence.Serving = sentence.Serving && (earlier == nil || earlier.Serving)
	if earlier == nil || sentence.Kill && !earlier.Kill || sentence.Grace < earlier.Grace && sentence.By.Before(earlier.By) {
		p.plan.Sentences[run.ID] = sentence
	}
}

// stop carries out a container's sentence: the hook at once, and the signal when
// it is the container's turn or its time is up.
func (p *planner) stop(run *cri.Container, itsTurn bool) {
	note := p.Notes[run.ID]
	if note.KillOrder == nil {
		return
	}
	by := note.KillOrder.By
	switch inTime := by.After(p.Now); {
	case inTime && run.Running() && !note.PreStopDone && p.PreStopHook(run) != nil:
		p.do(Action{Kind: PreStop, Container: run.Name, ID: run.ID})
		p.wakeAt(by)
	case inTime && !itsTurn:
		p.wakeAt(by)
	default:
		p.do(Action{Kind: Stop, Container: run.Name, ID: run.ID, By: by, Kill: note.KillOrder.Kill})
	}
}

// PreStopHook returns a container's preStop hook, or nil.
func (s *State) PreStopHook(run *cri.Container) *v1.LifecycleHandler {
	if c, _ := podspec.Container(s.Pod, run.Name); c != nil && c.Lifecycle != nil {
		return c.Lifecycle.PreStop
	}
	return nil
}

// alive returns the containers that may have a process, but for those still being started.
func (s *State) alive() []*cri.Container {
	return slices.DeleteFunc(slices.Clone(s.Runtime.Containers), func(c *cri.Container) bool { return !c.Alive() || s.starting(c) })
}

// stopOldSandboxes stops each sandbox but current, which may be nil: first its
// containers, then its network. It reports whether each of the two is done.
func (p *planner) stopOldSandboxes(current *cri.Sandbox, replace bool) (emptied, stopped bool) {
	if p.busy(RunSandbox) {
		return false, false
	}
	doomed := slices.DeleteFunc(p.alive(), func(c *cri.Container) bool { return current != nil && c.SandboxID == current.ID })
	for _, run := range doomed {
		p.sentence(run, KillOrder{Cause: "Stopping container " + run.Name, Grace: p.grace(), Replace: replace, Serving: p.Pod.DeletionTimestamp != nil})
		p.stop(run, !p.awaitsOthers(run, doomed))
	}
	if len(doomed) > 0 || current == nil && p.busy(Start) {
		return false, false
	}
	stopped = true
	for _, sandbox := range p.Runtime.Sandboxes {
		if sandbox != current && !p.Notes[sandbox.ID].Stopped {
			p.do(Action{Kind: StopSandbox, ID: sandbox.ID})
			stopped = false
		}
	}
	return true, stopped
}

// awaitsOthers reports whether a run must outlast one of the doomed, or a container
// that is still being started, and so may be running its postStart hook.
func (s *State) awaitsOthers(run *cri.Container, doomed []*cri.Container) bool {
	if _, role := podspec.Container(s.Pod, run.Name); role != podspec.Sidecar {
		return false
	}
	for key := range s.Running {
		if key.Kind == Start && s.stopsBefore(key.Subject, run.Name) {
			return true
		}
	}
	return slices.ContainsFunc(doomed, func(other *cri.Container) bool { return s.stopsBefore(other.Name, run.Name) })
}

// stopsBefore reports whether first must have exited before second is signalled.
// Sidecars outlast all that started after them, and so stop in reverse order.
func (s *State) stopsBefore(first, second string) bool {
	pastSecond := false
	for c, role := range podspec.Containers(s.Pod) {
		switch c.Name {
		case second:
			pastSecond = role == podspec.Sidecar
		case first:
			return pastSecond && role != podspec.Ephemeral
		}
	}
	return false
}
