package plan

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// pullAhead overlaps the first pulls with the volumes, the sandbox and the init containers. One that fails is not
// retried until its container is due to start.
func (p *planner) pullAhead() {
	first := true
	for c, role := range podspec.Containers(p.Pod) {
		// A tag that is always pulled may be moved by an init container.
		early := c.ImagePullPolicy != v1.PullAlways || first || len(p.Pod.Spec.InitContainers) == 0
		first = false
		pull := pullAction(c)
		_, failed := p.FailureOf(pull)
		_, starting := p.Running[Key{Start, c.Name}]
		_, tried := p.Failures[Key{Start, c.Name}]
		if early && role != podspec.Ephemeral && !failed && !starting && !tried && p.Images[c.Name].Name != c.Image && p.Latest(c.Name) == nil {
			p.do(pull)
		}
	}
}

func pullAction(c *v1.Container) Action { return Action{Kind: Pull, Container: c.Name, Image: c.Image} }

// initialize runs the init containers in order, keeps the sidecars among them
// running, and reports whether the app containers may start.
func (p *planner) initialize(sandbox *cri.Sandbox) bool {
	reached := p.reached(sandbox)
	for i := range p.Pod.Spec.InitContainers {
		c := &p.Pod.Spec.InitContainers[i]
		instance, passed := p.Latest(c.Name), i < reached
		if podspec.IsSidecar(c) {
			if instance.Exited() && p.appsEnding() {
				p.keep(Key{Start, c.Name})
			} else {
				p.start(sandbox, c)
			}
			if !passed && !p.Started(instance) {
				return false
			}
		} else if succeeded := p.ranIn(sandbox, c.Name) && instance.Exited() && instance.ExitCode == 0; !passed && !succeeded {
			p.start(sandbox, c)
			return false
		}
	}
	return true
}

// appsEnding reports whether each app container has ended or is being stopped, never to run again. The pod is then
// as good as terminating, and a terminating pod restarts no sidecar.
func (s *State) appsEnding() bool {
	return !slices.ContainsFunc(s.Pod.Spec.Containers, func(c v1.Container) bool {
		instance := s.Latest(c.Name)
		if !instance.Running() {
			return !instance.Exited() || s.ShouldRestart(instance, podspec.App)
		}
		order := s.Local[instance.ID].KillOrder
		return order == nil || order.ForceRestart || s.mayForceRestart(c.Name) || len(c.RestartPolicyRules) > 0
	})
}

// reached returns the position of the last init or app container that has run in a sandbox, or -1. That container
// proves that all init containers before it have completed.
func (s *State) reached(sandbox *cri.Sandbox) int {
	reached, i := -1, 0
	for c, role := range podspec.Containers(s.Pod) {
		_, starting := s.Running[Key{Start, c.Name}]
		if role != podspec.Ephemeral && (starting || s.ranIn(sandbox, c.Name)) {
			reached = i
		}
		i++
	}
	return reached
}

// PassedInits returns how many init containers, from the first, have a later container that has run in the current sandbox.
func (s *State) PassedInits() int { return max(s.reached(s.Sandbox()), 0) }

func (s *State) passed(init string) bool {
	return slices.IndexFunc(s.Pod.Spec.InitContainers, func(c v1.Container) bool { return c.Name == init }) < s.PassedInits()
}

// startApps starts the app containers one by one, as pods that order them with postStart hooks expect. A container
// that fails to start does not block the next, and restarts are not ordered.
func (p *planner) startApps(sandbox *cri.Sandbox) {
	queued := false
	for i := range p.Pod.Spec.Containers {
		c := &p.Pod.Spec.Containers[i]
		if instance := p.Latest(c.Name); instance.Exited() && !p.ShouldRestart(instance, podspec.App) {
			continue
		}
		_, starting := p.Running[Key{Start, c.Name}]
		switch {
		case p.ranIn(sandbox, c.Name):
			p.start(sandbox, c)
		case !queued || starting:
			_, startFailed := p.Failures[Key{Start, c.Name}]
			_, pullFailed := p.FailureOf(pullAction(c))
			queued = p.start(sandbox, c) && !startFailed && !pullFailed || queued
		}
	}
}

func (p *planner) startEphemeral(sandbox *cri.Sandbox) {
	// A new container may use a volume that none has needed so far.
	_, mountFailed := p.Failures[Key{Kind: Mount}]
	for c, role := range podspec.Containers(p.Pod) {
		if role == podspec.Ephemeral && !p.keep(Key{Start, c.Name}) && p.Latest(c.Name) == nil && (!p.VolumesDue || mountFailed) {
			p.start(sandbox, c)
		}
	}
}

// start takes the next step toward a running container, and reports whether one is under way.
func (p *planner) start(sandbox *cri.Sandbox, c *v1.Container) bool {
	if slices.ContainsFunc(p.Runtime.Containers, func(instance *cri.Container) bool { return instance.Name == c.Name && p.postStartPending(instance) }) || p.keep(Key{Start, c.Name}) {
		return true
	}
	instance := p.Latest(c.Name)
	if instance.Alive() {
		return false
	}
	if until, waiting := p.BackingOff(c, instance); waiting {
		p.wakeAt(until)
		return false
	}

	action := Action{Kind: Start, Container: c.Name, Image: c.Image, Attempt: p.NextAttempt(c.Name)}
	// An earlier Start may have left an instance that holds this attempt's name.
	for _, left := range p.Runtime.Containers {
		if left.Name != c.Name || uint32(left.RestartCount) < action.Attempt {
			continue
		}
		if until, inDoubt := p.startInDoubt(left); inDoubt {
			p.wakeAt(until)
			return true
		}
		if left.State != rt.ContainerState_CONTAINER_CREATED || left.SandboxID != sandbox.ID || left.Hash != spec.Hash(c) || p.Local[left.ID].Unstartable {
			return p.do(Action{Kind: RemoveContainer, Container: c.Name, ID: left.ID})
		}
		action.ID, action.Attempt = left.ID, uint32(left.RestartCount)
	}
	if failure, failed := p.FailureOf(action); failed && failure.RetryAt.After(p.Now) {
		p.wakeAt(failure.RetryAt)
		return false
	}
	if action.ID == "" && p.Images[c.Name].Name != c.Image {
		return slices.Contains(p.plan.Actions, pullAction(c)) || p.do(pullAction(c))
	}
	return !p.Mounted || !p.hasCgroupAndDevices() || p.do(action)
}

// resumePostStartHooks runs the postStart hooks that were interrupted, or never begun.
func (p *planner) resumePostStartHooks() {
	for _, instance := range p.Runtime.Containers {
		if p.postStartPending(instance) && !p.keep(Key{Start, instance.Name}) {
			p.do(Action{Kind: Start, Container: instance.Name, ID: instance.ID, Attempt: uint32(instance.RestartCount)})
		}
	}
}
