package plan

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// keptRuns is how many runs of each container stay in the runtime: the current
// one, and the one that `kubectl logs --previous` shows.
const keptRuns = 2

// Make decides what should be under way for a pod.
func Make(s *State) Plan {
	p := &planner{State: s, plan: Plan{Sentences: map[string]KillOrder{}}}
	switch {
	case s.Ending() != nil:
		p.end()
	case s.Admitted:
		p.live()
	}
	return p.plan
}

// live brings a pod up, and keeps it so.
func (p *planner) live() {
	if deadline, has := p.deadline(); has {
		p.wakeAt(deadline)
	}
	if !p.cgroupFits() {
		p.do(Action{Kind: SetCgroup})
	}
	if p.VolumesDue && p.mountCanWait() {
		p.wakeAt(p.MountAfter)
	} else if p.VolumesDue {
		p.do(Action{Kind: Mount})
	}
	if p.Assignable && !p.Assigned {
		p.do(Action{Kind: Assign})
	}
	p.pullAhead()
	p.collect()

	sandbox := p.Sandbox()
	emptied, stopped := p.stopOldSandboxes(sandbox, p.Pod.Spec.RestartPolicy != v1.RestartPolicyNever)
	if sandbox == nil {
		if !p.keep(Key{Kind: RunSandbox}) && stopped && p.placed() && (p.Mounted || p.tokenOnItsWay()) {
			p.do(Action{Kind: RunSandbox, Attempt: p.nextSandboxAttempt()})
		}
		return
	}

	p.supervise(sandbox)
	p.resize()
	p.resumeHooks()
	if !emptied {
		return
	}
	if p.initialize(sandbox) {
		p.startApps(sandbox)
	}
	p.startEphemeral(sandbox)
}

// resumeHooks runs the postStart hooks that were cut short, or never begun.
func (p *planner) resumeHooks() {
	for _, run := range p.Runtime.Containers {
		if p.hookDue(run) && !p.keep(Key{Start, run.Name}) {
			p.do(Action{Kind: Start, Container: run.Name, ID: run.ID, Attempt: uint32(run.RestartCount)})
		}
	}
}

// prepared reports whether containers have what they need.
func (s *State) prepared() bool { return s.Mounted && s.placed() }

// mountCanWait reports whether a pod's turn is still to come, and no container needs its volumes before then.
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

// placed reports whether a pod has its cgroup and devices. A resize that the cgroup refuses holds up nothing.
func (s *State) placed() bool {
	_, refused := s.Failures[Key{Kind: SetCgroup}]
	return (s.Assigned || !s.Assignable) && (s.cgroupFits() || s.Cgroup != nil && refused)
}

// tokenOnItsWay reports whether the volumes lack only the API server's replies, which the sandbox's set-up can overlap.
// Any other volume may stay away for long, and its pod should hold no address meanwhile.
func (s *State) tokenOnItsWay() bool {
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

// pullAhead overlaps the first pulls with the volumes, the sandbox and the init
// containers. One that fails is left until the container's turn.
func (p *planner) pullAhead() {
	first := true
	for c, role := range podspec.Containers(p.Pod) {
		// A tag that is always pulled may be moved by an init container.
		early := c.ImagePullPolicy != v1.PullAlways || first || len(p.Pod.Spec.InitContainers) == 0
		first = false
		pull := pullOf(c)
		_, failed := p.FailureOf(pull)
		_, starting := p.Running[Key{Start, c.Name}]
		_, tried := p.Failures[Key{Start, c.Name}]
		if early && role != podspec.Ephemeral && !failed && !starting && !tried && p.Images[c.Name] != c.Image && p.Latest(c.Name) == nil {
			p.do(pull)
		}
	}
}

func pullOf(c *v1.Container) Action { return Action{Kind: Pull, Container: c.Name, Image: c.Image} }

// initialize runs the init containers in order, keeps the sidecars among them
// running, and reports whether the app containers may start.
func (p *planner) initialize(sandbox *cri.Sandbox) bool {
	// Whatever has run in this sandbox proves that all before it had their turn.
	reached, i := -1, 0
	for c, role := range podspec.Containers(p.Pod) {
		_, starting := p.Running[Key{Start, c.Name}]
		if role != podspec.Ephemeral && (starting || p.ranIn(sandbox, c.Name)) {
			reached = i
		}
		i++
	}
	for i := range p.Pod.Spec.InitContainers {
		c := &p.Pod.Spec.InitContainers[i]
		run, passed := p.Latest(c.Name), i < reached
		if podspec.IsSidecar(c) {
			p.start(sandbox, c)
			if !passed && !p.Started(run) {
				return false
			}
		} else if succeeded := p.ranIn(sandbox, c.Name) && run.Exited() && run.ExitCode == 0; !passed && !succeeded {
			p.start(sandbox, c)
			return false
		}
	}
	return true
}

// startApps starts the app containers one by one, as pods that order them with
// postStart hooks expect. One that fails holds up no other, nor does a restart wait.
func (p *planner) startApps(sandbox *cri.Sandbox) {
	queued := false
	for i := range p.Pod.Spec.Containers {
		c := &p.Pod.Spec.Containers[i]
		if run := p.Latest(c.Name); run.Exited() && !p.Restarts(run, podspec.App) {
			continue
		}
		_, starting := p.Running[Key{Start, c.Name}]
		switch {
		case p.ranIn(sandbox, c.Name):
			p.start(sandbox, c)
		case !queued || starting:
			_, startFailed := p.Failures[Key{Start, c.Name}]
			_, pullFailed := p.FailureOf(pullOf(c))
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
	if slices.ContainsFunc(p.Runtime.Containers, func(run *cri.Container) bool { return run.Name == c.Name && p.hookDue(run) }) || p.keep(Key{Start, c.Name}) {
		return true
	}
	run := p.Latest(c.Name)
	if run.Alive() {
		return false
	}
	if until, waiting := p.BackingOff(c, run); waiting {
		p.wakeAt(until)
		return false
	}

	action := Action{Kind: Start, Container: c.Name, Image: c.Image}
	if run != nil {
		action.Attempt = uint32(run.RestartCount) + 1
	}
	// An earlier try may have left a container that holds this attempt's name.
	for _, left := range p.Runtime.Containers {
		if left.Name != c.Name || uint32(left.RestartCount) < action.Attempt {
			continue
		}
		if until, inDoubt := p.startInDoubt(left); inDoubt {
			p.wakeAt(until)
			return true
		}
		if left.State != rt.ContainerState_CONTAINER_CREATED || left.SandboxID != sandbox.ID || left.Hash != spec.Hash(c) || p.Notes[left.ID].Unstartable {
			return p.do(Action{Kind: RemoveContainer, Container: c.Name, ID: left.ID})
		}
		action.ID, action.Attempt = left.ID, uint32(left.RestartCount)
	}
	if failure, failed := p.FailureOf(action); failed && failure.RetryAt.After(p.Now) {
		p.wakeAt(failure.RetryAt)
		return false
	}
	if action.ID == "" && p.Images[c.Name] != c.Image {
		return slices.Contains(p.plan.Actions, pullOf(c)) || p.do(pullOf(c))
	}
	return !p.prepared() || p.do(action)
}

// collect removes the runs and sandboxes that nothing refers to any more.
func (p *planner) collect() {
	inUse := map[string]bool{}
	for _, c := range p.Runtime.Containers {
		inUse[c.SandboxID] = true
	}
	for c := range podspec.Containers(p.Pod) {
		runs := p.Runs(c.Name)
		for _, run := range runs[min(keptRuns, len(runs)):] {
			if run.Exited() {
				p.do(Action{Kind: RemoveContainer, Container: c.Name, ID: run.ID})
			}
		}
	}
	for i, sandbox := range p.Runtime.Sandboxes {
		if i > 0 && !inUse[sandbox.ID] && p.Notes[sandbox.ID].Stopped {
			p.do(Action{Kind: RemoveSandbox, ID: sandbox.ID})
		}
	}
}
