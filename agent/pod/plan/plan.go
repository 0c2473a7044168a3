package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/internal/podspec"
)

// keptInstances is how many instances of each container stay in the runtime: the current one, and the one that
// `kubectl logs --previous` shows.
const keptInstances = 2

// A Plan lists every action that should be running. The worker starts those that are not, and cancels any other.
type Plan struct {
	Actions []Action
	// KillOrders are the new ones, by container ID. The worker records them in Memory and plans again, which
	// yields the actions that carry them out.
	KillOrders map[string]KillOrder
	// WakeAt is when the plan changes by the passing of time alone, or zero.
	WakeAt time.Time
}

type planner struct {
	*State
	plan Plan
}

// do adds an action to the plan, unless it has failed and its retry is not yet due. It reports whether it did.
func (p *planner) do(action Action) bool {
	if failure, failed := p.FailureOf(action); failed && failure.RetryAt.After(p.Now) {
		p.wakeAt(failure.RetryAt)
		return false
	}
	p.plan.Actions = append(p.plan.Actions, action)
	return true
}

// keep leaves an action running, and reports whether there was one.
func (p *planner) keep(key Key) bool {
	running, found := p.Running[key]
	if found {
		p.plan.Actions = append(p.plan.Actions, running.Action)
	}
	return found
}

func (p *planner) wakeAt(at time.Time) {
	if p.plan.WakeAt.IsZero() || at.Before(p.plan.WakeAt) {
		p.plan.WakeAt = at
	}
}

// Compute returns the plan for a pod.
func Compute(s *State) Plan {
	p := &planner{State: s, plan: Plan{KillOrders: map[string]KillOrder{}}}
	switch {
	case s.Termination() != nil:
		p.terminate()
	case s.Admitted:
		p.syncLive()
	}
	p.exemptFromSocketHook()
	return p.plan
}

// exemptFromSocketHook covers running containers, also those of a terminating pod:
// the hook may be newer than they are, and so may the pod's annotation.
func (p *planner) exemptFromSocketHook() {
	sandbox := p.Sandbox()
	if p.SocketHookOptOut && sandbox != nil && !p.Local[sandbox.ID].SocketHookExempt && slices.ContainsFunc(p.Runtime.Containers, (*cri.Container).Running) {
		p.do(Action{Kind: ExemptFromSocketHook, ID: sandbox.ID})
	}
}

// syncLive plans for a pod that is admitted and not terminating.
func (p *planner) syncLive() {
	if deadline, has := p.deadline(); has {
		p.wakeAt(deadline)
	}
	if !p.cgroupUpToDate() {
		p.do(Action{Kind: SetCgroup})
	}
	if p.VolumesDue && p.mountCanWait() {
		p.wakeAt(p.MountAfter)
	} else if p.VolumesDue {
		p.do(Action{Kind: Mount})
	}
	if p.NeedsDevices && !p.DevicesAllocated {
		p.do(Action{Kind: AllocateDevices})
	}
	p.pullAhead()
	if p.RestartingAll() {
		p.restartAll()
		return
	}
	p.collectGarbage()

	sandbox := p.Sandbox()
	emptied, stopped := p.stopOldSandboxes(sandbox, podspec.RecreatesSandbox(p.Pod))
	if sandbox == nil {
		if !p.keep(Key{Kind: RunSandbox}) && stopped && p.hasCgroupAndDevices() && (p.Mounted || p.awaitsOnlyToken()) {
			p.do(Action{Kind: RunSandbox, Attempt: p.nextSandboxAttempt()})
		}
		return
	}

	p.killUnhealthy(sandbox)
	p.resize()
	p.resumePostStartHooks()
	if !emptied {
		return
	}
	if p.initialize(sandbox) {
		p.startApps(sandbox)
	}
	p.startEphemeral(sandbox)
}

// mountCanWait reports whether MountAfter is still ahead, and no container needs its volumes before then.
func (s *State) mountCanWait() bool {
	_, begun := s.Running[Key{Kind: Mount}]
	if begun || s.Mounted || !s.Now.Before(s.MountAfter) || s.Sandbox() == nil {
		return false
	}
	for c, role := range podspec.Containers(s.Pod) {
		if role != podspec.Init && !s.Latest(c.Name).Running() {
			return false
		}
	}
	return true
}

// hasCgroupAndDevices is also true if only a resize of the cgroup
// has failed, which must not keep containers from starting.
func (s *State) hasCgroupAndDevices() bool {
	_, refused := s.Failures[Key{Kind: SetCgroup}]
	return (s.DevicesAllocated || !s.NeedsDevices) && (s.cgroupUpToDate() || s.Cgroup != nil && refused)
}

// awaitsOnlyToken reports whether the pod's only volumes are those for API access, so that the sandbox can be
// created while they mount. Any other volume may take long, and its pod should hold no IP address meanwhile.
func (s *State) awaitsOnlyToken() bool {
	_, failed := s.Failures[Key{Kind: Mount}]
	return !failed && len(s.Pod.Spec.Volumes) > 0 && !slices.ContainsFunc(s.Pod.Spec.Volumes, func(v v1.Volume) bool { return !isAPIAccess(v) })
}

// isAPIAccess reports whether a volume holds only what a pod is given to call the API server with.
func isAPIAccess(volume v1.Volume) bool {
	const clusterCA = "kube-root-ca.crt" // which the control plane keeps in every namespace
	return volume.Projected != nil && !slices.ContainsFunc(volume.Projected.Sources, func(source v1.VolumeProjection) bool {
		return source.ServiceAccountToken == nil && source.DownwardAPI == nil && (source.ConfigMap == nil || source.ConfigMap.Name != clusterCA)
	})
}

func (s *State) nextSandboxAttempt() uint32 {
	if len(s.Runtime.Sandboxes) == 0 {
		return 0
	}
	return s.Runtime.Sandboxes[0].Attempt + 1
}

// collectGarbage removes old instances, and the stopped sandboxes that have no instance left.
func (p *planner) collectGarbage() {
	for c := range podspec.Containers(p.Pod) {
		instances := p.Instances(c.Name)
		for _, instance := range instances[min(keptInstances, len(instances)):] {
			if instance.Exited() {
				p.do(Action{Kind: RemoveContainer, Container: c.Name, ID: instance.ID})
			}
		}
	}
	for i, sandbox := range p.Runtime.Sandboxes {
		inUse := slices.ContainsFunc(p.Runtime.Containers, func(c *cri.Container) bool { return c.SandboxID == sandbox.ID })
		if i > 0 && !inUse && p.Local[sandbox.ID].SandboxStopped {
			p.do(Action{Kind: RemoveSandbox, ID: sandbox.ID})
		}
	}
}
