package plan

import (
	"slices"
	"time"

	"keelson/cri"
	"keelson/internal/podspec"
)

// The action RestartAllContainers stops and removes every instance of a pod's init and app containers, after which
// the pod starts as a new one does. Stock does the same, so either agent can finish what the other began.
//
// The runtime is the only record of it. The triggers, whose exit codes asked for the restart, are removed last. So
// while one is there the removal goes on, and after that each container without an instance has yet to run again.

// RestartingAllReason is the reason, in a status, of a container that was removed to restart them all.
const RestartingAllReason = "RestartingAllContainers"

// RestartingAll reports whether a pod's containers are being stopped and removed, to start again.
func (s *State) RestartingAll() bool { return len(s.triggers()) > 0 }

// triggers returns the instances whose exit restarts all containers.
func (s *State) triggers() (triggers []*cri.Container) {
	if s.Terminating || !podspec.MayRestartAll(s.Pod) {
		return nil
	}
	for _, c := range s.Runtime.Containers {
		if c.Alive() {
			continue
		}
		if instance := s.Latest(c.Name); instance.Exited() && instance.ID == c.ID && podspec.RestartsAllAfter(s.Pod, c.Name, instance.ExitCode) {
			triggers = append(triggers, instance)
		}
	}
	if len(triggers) == 0 {
		return nil
	}
	// A sidecar that exits after the pod has run its course, as when it is stopped for that reason, restarts nothing.
	at, over := s.ranItsCourse()
	return slices.DeleteFunc(triggers, func(trigger *cri.Container) bool { return over && trigger.FinishedAt.After(at) })
}

// Superseded reports whether a container's newest instance is followed by another because all containers restart.
func (s *State) Superseded(instance *cri.Container) bool {
	if instance == nil || !podspec.MayRestartAll(s.Pod) {
		return false
	}
	_, role := podspec.Container(s.Pod, instance.Name)
	return role != podspec.Ephemeral && (s.removedForRestart(instance) || s.RestartingAll())
}

// removedForRestart reports whether an instance is known only from the status, and its container has yet to run
// again. That status may be from before the restart, so it cannot tell who removed the instance.
func (s *State) removedForRestart(instance *cri.Container) bool {
	if instance == nil || !s.mayBeRemovedForRestart(instance.ID) {
		return false
	}
	_, role := podspec.Container(s.Pod, instance.Name)
	return role != podspec.Ephemeral && (role != podspec.Init || !s.passed(instance.Name))
}

func (s *State) mayBeRemovedForRestart(id string) bool {
	return podspec.MayRestartAll(s.Pod) && Instance(s.Runtime, id) == nil
}

// restartAllBackOff returns how long after a trigger's exit it may be removed. Stock never waits, and so lets a
// container that fails at once keep the runtime busy. This wait does not grow, since the pods of one job restart together.
func (s *State) restartAllBackOff(instance *cri.Container) time.Duration {
	if instance.RestartCount == 0 || Instance(s.Runtime, instance.ID) == nil || !podspec.RestartsAllAfter(s.Pod, instance.Name, instance.ExitCode) {
		return 0
	}
	ran := max(instance.FinishedAt.Sub(instance.CreatedAt), 0).Truncate(time.Second)
	return max(min(initialBackOff, s.MaxBackOff)-ran, 0)
}

// restartAll stops the init and app containers, with no grace period and no hook, and removes each once it has exited.
func (p *planner) restartAll() {
	triggers, others := p.triggers(), false
	alive := p.alive()
	for _, instance := range p.Runtime.Containers {
		_, role := podspec.Container(p.Pod, instance.Name)
		if role == podspec.Ephemeral || slices.ContainsFunc(triggers, func(t *cri.Container) bool { return t.ID == instance.ID }) {
			continue
		}
		others = true
		_, starting := p.Running[Key{Start, instance.Name}]
		switch {
		case starting: // the plan no longer lists that action, so it is about to end
		case !instance.Alive():
			p.removeForRestart(instance)
		case !p.mustOutlastOthers(instance, alive):
			p.orderKill(instance, KillOrder{Cause: "Container " + instance.Name + " is stopped to restart all containers", ForceRestart: true})
			if order := p.Local[instance.ID].KillOrder; order != nil {
				p.do(Action{Kind: Stop, Container: instance.Name, ID: instance.ID, Deadline: order.Deadline, Kill: order.Kill})
			}
		}
	}
	if others || p.busy(Start) {
		return
	}
	for _, trigger := range triggers {
		c, _ := podspec.Container(p.Pod, trigger.Name)
		if until, waiting := p.BackingOff(c, trigger); waiting {
			p.wakeAt(until)
		} else {
			p.removeForRestart(trigger)
		}
	}
}

// removeForRestart keeps the log of a container's newest instance, which also records its restart count.
func (p *planner) removeForRestart(instance *cri.Container) {
	latest := p.Latest(instance.Name)
	p.do(Action{Kind: RemoveContainer, Container: instance.Name, ID: instance.ID, KeepLog: latest != nil && latest.ID == instance.ID})
}

// NextAttempt returns the restart count of a container's next instance.
func (s *State) NextAttempt(name string) uint32 {
	next := s.LoggedAttempts[name]
	if instance := s.Latest(name); instance != nil {
		return max(next, uint32(instance.RestartCount)+1)
	}
	// Stock's status of a container that it has removed names no instance, and already counts the restart.
	if last := s.LastStatus(name); last != nil {
		return max(next, uint32(last.RestartCount))
	}
	return next
}
