package plan

import (
	"fmt"
	"strings"
	"time"
)

// A Kind is a sort of action.
type Kind int

// The kinds, in the order of a pod's life. The type of the same name in package actions describes each.
const (
	SetCgroup Kind = iota
	Mount
	AllocateDevices
	Pull
	RunSandbox
	Start
	ExemptFromSocketHook
	Resize
	PreStop
	LeaveEndpoints
	Stop
	StopSandbox
	RemoveContainer
	RemoveSandbox
	Release
	Purge
)

// kindTexts holds each kind's name, and the phrase that describes an action of that kind.
var kindTexts = [...]struct{ name, phrase string }{
	SetCgroup:            {"cgroup", "set up its cgroup"},
	Mount:                {"volumes", "mount its volumes"},
	AllocateDevices:      {"devices", "get its devices and CPUs"},
	Pull:                 {"pull", "pull image"},
	RunSandbox:           {"sandbox", "create its sandbox and network"},
	Start:                {"start", "start container"},
	ExemptFromSocketHook: {"socket-hook", "opt out of the socket hook"},
	Resize:               {"resize", "resize container"},
	PreStop:              {"prestop", "finish the preStop hook of container"},
	LeaveEndpoints:       {"endpoints", "leave its Services' endpoints"},
	Stop:                 {"stop", "stop container"},
	StopSandbox:          {"stop-sandbox", "stop its sandbox and network"},
	RemoveContainer:      {"remove-container", "remove a dead run of container"},
	RemoveSandbox:        {"remove-sandbox", "remove a dead sandbox"},
	Release:              {"release", "release its volumes and cgroup"},
	Purge:                {"purge", "remove its files"},
}

// String returns the kind's name in metrics, traces and `keelson why`.
func (k Kind) String() string { return kindTexts[k].name }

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
	// KeepLog is true of a RemoveContainer that leaves the instance's log.
	KeepLog bool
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
	if a.Kind == Pull {
		return fmt.Sprintf("%s %q", kindTexts[Pull].phrase, a.Image)
	}
	return strings.TrimSpace(kindTexts[a.Kind].phrase + " " + a.Container)
}
