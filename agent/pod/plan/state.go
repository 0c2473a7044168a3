// Package plan owns pod semantics: from a pod's spec and what is known of it,
// it decides what should be under way. It does no I/O and reads no clock.
package plan

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
)

// State is all that is known of one pod at one instant.
type State struct {
	Now time.Time
	// Pod is the spec, with the resources that the node has granted.
	Pod *v1.Pod
	// Last is the status most recently published, by this process or an earlier one.
	Last    v1.PodStatus
	Runtime cri.Pod
	// Admitted is true once the pod may take up room on the node.
	Admitted bool
	// Gone is true when the pod's source no longer has it.
	Gone bool
	// Eviction is set when the node has decided that the pod must not run.
	Eviction *Eviction
	// Assignable is true of a pod that needs devices, exclusive CPUs or resource claims.
	Assignable bool
	// MaxDelay caps the back-off between restarts.
	MaxDelay time.Duration
	// MountAfter is the turn of a pod that was found running to have its volumes refreshed.
	MountAfter time.Time
	Memory
}

// An Eviction is the node's reason to end a pod, or never to start it.
type Eviction struct {
	Reason, Message string
	// Disruption is the message of a DisruptionTarget condition, if one is due.
	Disruption string
	// Rejected is true if the pod was never admitted.
	Rejected bool
	// Grace, if set, caps the pod's grace period. Zero kills it at once, with no hook.
	Grace *time.Duration
	// Annotations go on the event.
	Annotations map[string]string
}

// Memory is what a worker has learned from its own actions. It may be lost at
// any time, at the price of doing something that is safe to repeat.
type Memory struct {
	Running  map[Key]Step
	Failures map[Key]Failure
	// Notes are kept by container or sandbox ID.
	Notes map[string]Note
	// Images holds, by container name, the image that was made ready for its next run.
	Images map[string]string
	// Delays holds, by container name, the back-off before its next restart.
	Delays map[string]time.Duration
	// Outdated holds, by container name, the latest request to replace the runs that had begun by then.
	Outdated map[string]RestartRequest

	// Cgroup is the pod whose resources the pod's cgroup was last set to.
	Cgroup *v1.Pod
	// Mounted is true once the volumes have been set up. VolumesDue is true
	// whenever they may be out of date.
	Mounted, VolumesDue bool
	// Assigned, Released and Purged record that those actions are done.
	Assigned, Released, Purged bool
	// DiskWanted is true once the node has asked for the space that the pod's dead containers take.
	DiskWanted bool
}

// NewMemory returns the memory of a worker that has done nothing yet.
func NewMemory() Memory {
	return Memory{
		Running:  map[Key]Step{},
		Failures: map[Key]Failure{},
		Notes:    map[string]Note{},
		Images:   map[string]string{},
		Delays:   map[string]time.Duration{},
		Outdated: map[string]RestartRequest{},
	}
}

// A RestartRequest says that the runs that began before a time cannot work any more.
type RestartRequest struct {
	Before time.Time
	Cause  string
}

// A Step is an action that is under way.
type Step struct {
	Action
	Since time.Time
	// Progress is what it last said that it was doing.
	Progress string
}

// A Failure is how an action last ended.
type Failure struct {
	Action Action
	// Reason is the waiting reason to show, if the failure has one of its own.
	Reason, Message string
	// Count is the number of failures in a row.
	Count   int
	RetryAt time.Time
}

// A Note is what is known of a container or sandbox beyond what the runtime says.
type Note struct {
	// Started and Ready are the verdicts of the probes. FailedProbe names the
	// one, "startup" or "liveness", that has given up on the container.
	Started, Ready bool
	FailedProbe    string
	// Finding is what that probe found, and ReadyAt when the container first was ready.
	Finding string
	ReadyAt time.Time
	// HookError is set if the postStart hook did not succeed.
	HookError string
	// HookDue is true if its start was cut short before its postStart hook had ended.
	HookDue bool
	// StartRefused is true if the runtime gave a verdict against starting it.
	StartRefused bool
	// Unstartable is true if no further start of it is worth trying.
	Unstartable bool
	// StartSeen is when a container that is listed as created was first found to show signs of a start.
	StartSeen time.Time
	// Resources are those that the container was last given.
	Resources *v1.ResourceRequirements
	// Unsure is true if it may have others: a call went unanswered, or was another process's.
	Unsure bool
	// Linked is true once its log has a link.
	Linked bool
	// KillOrder is set once the container has been told to stop.
	KillOrder *KillOrder
	// PreStopDone is true once its preStop hook has ended.
	PreStopDone bool
	// Signalled is true once it is taken to have had its stop signal.
	Signalled bool
	// Stopped is true of a sandbox whose network has been torn down.
	Stopped bool
}

// A KillOrder says that a container must stop.
type KillOrder struct {
	// Cause is the text of the Killing event.
	Cause string
	// Grace is the time that was allowed, and By is when it runs out.
	Grace time.Duration
	By    time.Time
	// Replace is true if the container runs again whatever its exit code.
	Replace bool
	// Kill is true if it gets neither its hook nor SIGTERM.
	Kill bool
	// Serving is true if the container stays as ready as its probe finds it. That holds only
	// for a deletion, which Services see, and may drain connections through.
	Serving bool
}
