package plan

import (
	"fmt"
	"time"
)

// A Kind is a sort of action.
type Kind int

// The kinds, in the order of a pod's life.
const (
	// SetCgroup makes the pod's cgroup, or changes its limits.
	SetCgroup Kind = iota
	// Mount sets up the volumes, or refreshes them.
	Mount
	// Assign gives the pod its devices, exclusive CPUs and resource claims.
	Assign
	// Pull makes a container's image ready.
	Pull
	// RunSandbox makes a sandbox.
	RunSandbox
	// Start creates a container unless ID is set, starts it, and runs its postStart hook.
	Start
	// Resize gives a running container its new resources.
	Resize
	// PreStop runs a container's preStop hook.
	PreStop
	// Stop signals a container, and kills it at By.
	Stop
	// StopSandbox ends a sandbox and its network.
	StopSandbox
	// RemoveContainer deletes a dead container and its logs.
	RemoveContainer
	// RemoveSandbox deletes a dead sandbox.
	RemoveSandbox
	// Release gives back the volumes and cgroup of a pod that has ended.
	Release
	// Purge deletes all that is left of a pod that is gone.
	Purge
)

// String returns the kind's name in metrics, traces and `keelson why`.
func (k Kind) String() string {
	return [...]string{
		SetCgroup: "cgroup", Mount: "volumes", Assign: "devices", Pull: "pull", RunSandbox: "sandbox", Start: "start", Resize: "resize",
		PreStop: "prestop", Stop: "stop", StopSandbox: "stop-sandbox", RemoveContainer: "remove-container",
		RemoveSandbox: "remove-sandbox", Release: "release", Purge: "purge",
	}[k]
}

// An Action is one thing to do to a pod.
type Action struct {
	Kind Kind
	// Container is a container's name, and ID a container's or sandbox's ID.
	Container string
	ID        string
	Image     string
	Attempt   uint32
	By        time.Time
	// Kill is true of a Stop that sends no SIGTERM first.
	Kill bool
}

// A Key names what an action works on. Actions with one key never overlap.
type Key struct {
	Kind    Kind
	Subject string
}

// Key returns the action's key.
func (a Action) Key() Key {
	if a.Kind == Pull || a.Kind == Start {
		return Key{a.Kind, a.Container}
	}
	return Key{a.Kind, a.ID}
}

// String completes the sentence "The pod is waiting to ...".
func (a Action) String() string {
	switch a.Kind {
	case SetCgroup:
		return "set up its cgroup"
	case Mount:
		return "mount its volumes"
	case Assign:
		return "get its devices and CPUs"
	case Pull:
		return fmt.Sprintf("pull image %q", a.Image)
	case RunSandbox:
		return "create its sandbox and network"
	case Start:
		return "start container " + a.Container
	case Resize:
		return "resize container " + a.Container
	case PreStop:
		return "finish the preStop hook of container " + a.Container
	case Stop:
		return "stop container " + a.Container
	case StopSandbox:
		return "stop its sandbox and network"
	case RemoveContainer:
		return "remove a dead run of container " + a.Container
	case RemoveSandbox:
		return "remove a dead sandbox"
	case Release:
		return "release its volumes and cgroup"
	default:
		return "remove its files"
	}
}

// A Plan is what should be under way. An action that is under way and not in the
// plan is cancelled.
type Plan struct {
	Actions []Action
	// Sentences are new orders to stop, by container ID. The actions that carry
	// them out are in the next plan, once they have been noted.
	Sentences map[string]KillOrder
	// WakeAt is when the plan changes by the passing of time alone, or zero.
	WakeAt time.Time
}

// planner builds one plan.
type planner struct {
	*State
	plan Plan
}

// do asks for an action, unless it has failed and is not yet due again. It
// reports whether the action is in the plan.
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
	step, running := p.Running[key]
	if running {
		p.plan.Actions = append(p.plan.Actions, step.Action)
	}
	return running
}

func (p *planner) wakeAt(at time.Time) {
	if p.plan.WakeAt.IsZero() || at.Before(p.plan.WakeAt) {
		p.plan.WakeAt = at
	}
}

// FailureOf returns how this very action last failed.
func (s *State) FailureOf(action Action) (Failure, bool) {
	failure, failed := s.Failures[action.Key()]
	return failure, failed && failure.Action == action
}

// busy reports whether an action of one of the kinds is under way.
func (s *State) busy(kinds ...Kind) bool {
	for key := range s.Running {
		for _, kind := range kinds {
			if key.Kind == kind {
				return true
			}
		}
	}
	return false
}
