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
	// AllocateDevices gives the pod its devices, exclusive CPUs and resource claims.
	AllocateDevices
	// Pull makes a container's image ready.
	Pull
	// RunSandbox makes a sandbox.
	RunSandbox
	// Start creates a container unless ID is set, starts it, and runs its postStart hook.
	Start
	// ExemptFromSocketHook applies the opt-out of a pod whose containers run already. Start does so for any other.
	ExemptFromSocketHook
	// Resize gives a running container its new resources.
	Resize
	// PreStop runs a container's preStop hook.
	PreStop
	// Stop signals a container, and kills it at Deadline.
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
		SetCgroup: "cgroup", Mount: "volumes", AllocateDevices: "devices", Pull: "pull", RunSandbox: "sandbox", Start: "start", Resize: "resize",
		PreStop: "prestop", Stop: "stop", StopSandbox: "stop-sandbox", RemoveContainer: "remove-container",
		RemoveSandbox: "remove-sandbox", Release: "release", ExemptFromSocketHook: "socket-hook", Purge: "purge",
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
	Deadline  time.Time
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
	case AllocateDevices:
		return "get its devices and CPUs"
	case Pull:
		return fmt.Sprintf("pull image %q", a.Image)
	case RunSandbox:
		return "create its sandbox and network"
	case Start:
		return "start container " + a.Container
	case ExemptFromSocketHook:
		return "opt out of the socket hook"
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
