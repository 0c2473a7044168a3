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

// killUnhealthy stops each instance in the current sandbox for which there is a killReason.
func (p *planner) killUnhealthy(sandbox *cri.Sandbox) {
	for _, instance := range p.alive() {
		if instance.SandboxID != sandbox.ID {
			continue
		}
		if order, found := p.killReason(instance); found {
			p.orderKill(instance, order)
		}
		p.stop(instance, true)
	}
}

// killReason returns the order to stop an instance of a live pod, if it must be stopped.
func (s *State) killReason(instance *cri.Container) (KillOrder, bool) {
	c, role := podspec.Container(s.Pod, instance.Name)
	local := s.Local[instance.ID]
	// A sidecar restarts by its own policy. In a Never pod its event does not say so, and stock's does not either.
	mayRestart := s.mayForceRestart(instance.Name) && (role != podspec.Sidecar || podspec.RecreatesSandbox(s.Pod))
	subject := "Container " + instance.Name
	if role == podspec.Sidecar {
		subject = "Init container " + instance.Name
	}
	order := KillOrder{Grace: s.grace()}
	switch {
	case c == nil:
		order.Cause = subject + " is not in the pod's spec"
	case instance != s.Latest(instance.Name):
		order.Cause = subject + " has a newer run"
	case !instance.Running():
		order.Cause, order.ForceRestart = subject+" is in an unknown state", mayRestart
	case local.PostStartError != "":
		order.Cause = "FailedPostStartHook"
	case role == podspec.Init && s.RestartRequested(instance):
		// An init container that exits with code 0 on SIGTERM would count as completed.
		order.Cause, order.Kill = subject+": "+s.RestartRequests[instance.Name].Cause+", will be restarted", true
	case role == podspec.Init || role == podspec.Ephemeral:
		return KillOrder{}, false
	case instance.Hash != spec.Hash(c):
		order.Cause, order.ForceRestart = subject+" definition changed", true
	case local.FailedProbe != "":
		order.Cause, order.ForceRestart = fmt.Sprintf("%s failed %s probe", subject, local.FailedProbe), mayRestart
		probe := c.LivenessProbe
		if local.FailedProbe == "startup" {
			probe = c.StartupProbe
		}
		if probe != nil && probe.TerminationGracePeriodSeconds != nil {
			order.Grace = seconds(*probe.TerminationGracePeriodSeconds)
		}
	case s.resizeRestarts(c, instance):
		order.Cause, order.ForceRestart = subject+" resize requires restart", true
	case s.RestartRequested(instance):
		order.Cause, order.ForceRestart = subject+": "+s.RestartRequests[instance.Name].Cause, true
	default:
		return KillOrder{}, false
	}
	if order.ForceRestart {
		order.Cause += ", will be restarted"
	}
	return order, true
}

// RestartRequested reports whether a RestartRequest covers an instance, and its restart policy allows another.
func (s *State) RestartRequested(instance *cri.Container) bool {
	return instance.StartedAt.Before(s.RestartRequests[instance.Name].Before) && s.mayForceRestart(instance.Name)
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

// orderKill adds a KillOrder to the plan. An order replaces an earlier one only if it stops the instance sooner.
func (p *planner) orderKill(instance *cri.Container, order KillOrder) {
	// Even a forced deletion leaves a preStop hook a moment to run in.
	order.Deadline = p.Now.Add(max(order.Grace, time.Second))
	if order.Kill = order.Kill || p.Eviction != nil && p.Eviction.Grace != nil && *p.Eviction.Grace == 0; order.Kill {
		order.Deadline = p.Now
	}
	earlier := p.Local[instance.ID].KillOrder
	order.KeepReady = order.KeepReady && (earlier == nil || earlier.KeepReady)
	if earlier == nil || order.Kill && !earlier.Kill || order.Grace < earlier.Grace && order.Deadline.Before(earlier.Deadline) {
		p.plan.KillOrders[instance.ID] = order
	}
}

// stop carries out an instance's KillOrder: it runs the preStop hook at once, and sends the signal once the
// instance is due in the termination order, or its grace period has ended.
func (p *planner) stop(instance *cri.Container, due bool) {
	local := p.Local[instance.ID]
	if local.KillOrder == nil {
		return
	}
	deadline := local.KillOrder.Deadline
	c, _ := podspec.Container(p.Pod, instance.Name)
	hasHook := c != nil && c.Lifecycle != nil && c.Lifecycle.PreStop != nil
	switch inTime := deadline.After(p.Now); {
	case inTime && instance.Running() && !local.PreStopDone && hasHook:
		p.do(Action{Kind: PreStop, Container: instance.Name, ID: instance.ID})
		p.wakeAt(deadline)
	case inTime && !due:
		p.wakeAt(deadline)
	default:
		// A hook that outlasts the grace period has the time that is left to its container.
		if !local.KillOrder.Kill {
			p.keep(Key{PreStop, instance.ID})
		}
		p.do(Action{Kind: Stop, Container: instance.Name, ID: instance.ID, Deadline: deadline, Kill: local.KillOrder.Kill})
	}
}

// alive returns the instances that may have a process, except those that are still being started.
func (s *State) alive() []*cri.Container {
	return slices.DeleteFunc(slices.Clone(s.Runtime.Containers), func(c *cri.Container) bool { return !c.Alive() || s.starting(c) })
}

// stopOldSandboxes stops each sandbox but current, which may be nil: first its
// containers, then its network. It reports whether each of the two is done.
func (p *planner) stopOldSandboxes(current *cri.Sandbox, forceRestart bool) (emptied, stopped bool) {
	if p.busy(RunSandbox) {
		return false, false
	}
	stopping := slices.DeleteFunc(p.alive(), func(c *cri.Container) bool { return current != nil && c.SandboxID == current.ID })
	held := p.holdForEndpoints(stopping)
	for _, instance := range stopping {
		restart := forceRestart && p.mayForceRestart(instance.Name)
		p.orderKill(instance, KillOrder{Cause: "Stopping container " + instance.Name, Grace: p.grace(), ForceRestart: restart, KeepReady: p.Pod.DeletionTimestamp != nil})
		p.stop(instance, !held && !p.mustOutlastOthers(instance, stopping))
	}
	if len(stopping) > 0 || current == nil && p.busy(Start) {
		return false, false
	}
	stopped = true
	for _, sandbox := range p.Runtime.Sandboxes {
		if sandbox != current && !p.Local[sandbox.ID].SandboxStopped {
			p.do(Action{Kind: StopSandbox, ID: sandbox.ID})
			stopped = false
		}
	}
	return true, stopped
}

// mustOutlastOthers reports whether a sidecar must wait for another instance that is stopping, or for one that is
// still being started and so may be running its postStart hook.
func (s *State) mustOutlastOthers(instance *cri.Container, stopping []*cri.Container) bool {
	for key := range s.Running {
		if key.Kind == Start && s.stopsBefore(key.Subject, instance.Name) {
			return true
		}
	}
	return slices.ContainsFunc(stopping, func(other *cri.Container) bool { return s.stopsBefore(other.Name, instance.Name) })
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
