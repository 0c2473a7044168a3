// Package plan decides which actions a pod needs: init order, sidecars, restarts, back-off, resize and termination
// order. It does no I/O and reads no clock. Stock's counterpart is computePodActions.
//
// An instance is one container in the runtime. Each restart of a container of the pod's spec creates a new
// instance, with a new ID and the next restart count.
package plan

import (
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

// State is all that is known of one pod at one instant.
type State struct {
	Now time.Time
	// Pod is the spec, with the resources that the node has allocated to it.
	Pod *v1.Pod
	// Last is the status most recently published, by this process or an earlier one.
	Last    v1.PodStatus
	Runtime cri.Pod
	// Admitted is true once the pod has passed the node's admission.
	Admitted bool
	// Gone is true when the pod's source, the API server or a manifest, no longer has it.
	Gone bool
	// Eviction is set when the node has decided that the pod must not run.
	Eviction *Eviction
	// NeedsDevices is true of a pod that needs devices, exclusive CPUs or resource claims.
	NeedsDevices bool
	// SocketHookOptOut is true of a pod whose connections must bypass the proxy's socket hook.
	SocketHookOptOut bool
	// EndpointTimeout, for a terminating pod that was an endpoint of a Service, bounds its wait to be removed. Else it is zero.
	EndpointTimeout time.Duration
	// MaxBackOff caps the back-off between restarts.
	MaxBackOff time.Duration
	// MountAfter delays the first refresh of the volumes of a pod that was found running.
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
	// Preempted is true if the pod makes room for a critical one.
	Preempted bool
	// Grace, if set, caps the pod's grace period. Zero kills it at once, with no hook.
	Grace *time.Duration
	// Annotations go on the event.
	Annotations map[string]string
}

// Memory is what a worker remembers of its own actions. A restart of the agent loses it, which only repeats work
// that is safe to repeat.
type Memory struct {
	Running  map[Key]RunningAction
	Failures map[Key]Failure
	// Local is keyed by container or sandbox ID.
	Local map[string]LocalState
	// Images holds, by container name, the image that was pulled for its next instance.
	Images map[string]Image
	// BackOffs holds, by container name, the back-off before its next restart.
	BackOffs map[string]time.Duration
	// RestartRequests holds the latest request for each container name.
	RestartRequests map[string]RestartRequest
	// LoggedAttempts holds, for the containers that were found with logs and no instance, the restart count that
	// follows those logs; or, for a static pod that was put back, that follows its last run. It is never changed in place.
	LoggedAttempts map[string]uint32
	// Terminating is true once the pod has had a Termination, which no later exit may undo.
	Terminating bool

	// Cgroup is the pod whose resources the pod's cgroup was last set to.
	Cgroup *v1.Pod
	// AdoptedPodLevel has, until Cgroup is first set, the resources at pod level that an earlier agent had set it to.
	AdoptedPodLevel *v1.ResourceRequirements
	// Mounted is true once the volumes have been set up. VolumesDue is true
	// whenever they may be out of date.
	Mounted, VolumesDue bool
	// VolumeChanges counts the changes to the volumes' inputs, and VolumesSynced is the count that
	// the last Mount saw. RefreshVolumesAt is when a token in them needs renewal, or zero.
	VolumeChanges, VolumesSynced int
	RefreshVolumesAt             time.Time
	// These record that the actions AllocateDevices, LeaveEndpoints, Release and Purge have succeeded.
	DevicesAllocated, LeftEndpoints, Released, Purged bool
	// ReclaimDisk is true once eviction has asked for the pod's dead containers to be removed.
	ReclaimDisk bool
}

// NewMemory returns the memory of a worker that has done nothing yet.
func NewMemory() Memory {
	return Memory{
		Running:         map[Key]RunningAction{},
		Failures:        map[Key]Failure{},
		Local:           map[string]LocalState{},
		Images:          map[string]Image{},
		BackOffs:        map[string]time.Duration{},
		RestartRequests: map[string]RestartRequest{},
	}
}

// Clone returns a copy that later changes to s do not affect. What s points to, such as the pod, is never changed in place.
func (s *State) Clone() *State {
	c := *s
	c.Running, c.Failures, c.Local = maps.Clone(s.Running), maps.Clone(s.Failures), maps.Clone(s.Local)
	c.Images, c.BackOffs, c.RestartRequests = maps.Clone(s.Images), maps.Clone(s.BackOffs), maps.Clone(s.RestartRequests)
	return &c
}

// EditLocal changes the LocalState of an instance or a sandbox.
func (m *Memory) EditLocal(id string, edit func(*LocalState)) {
	local := m.Local[id]
	edit(&local)
	m.Local[id] = local
}

// An Image is the result of a Pull.
type Image struct {
	// Name is the image as the pod's spec named it.
	Name string
	Info *rt.Image
}

// A RestartRequest asks to replace the instances of a container that started before a time.
type RestartRequest struct {
	Before time.Time
	Cause  string
}

// A RunningAction is an action that has started and not ended.
type RunningAction struct {
	Action
	Since time.Time
	// Progress is the action's latest progress message.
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

// LocalState is what the worker knows of an instance or a sandbox, and the runtime does not.
type LocalState struct {
	// Started and Ready are the results of the probes. FailedProbe is "startup" or "liveness" once that probe has
	// reached its failure threshold.
	Started, Ready bool
	FailedProbe    string
	// ProbeMessage is the failed probe's output. ReadyAt is when the instance first became ready.
	ProbeMessage string
	ReadyAt      time.Time
	// PostStartError is set if the postStart hook did not succeed.
	PostStartError string
	// PostStartPending is true if the Start action was interrupted before the postStart hook had ended.
	PostStartPending bool
	// StartRefused is true if the runtime answered StartContainer with a definite error.
	StartRefused bool
	// Unstartable is true if the instance must be removed and created again.
	Unstartable bool
	// StartSeen is when an instance in the state CREATED was first found to show signs of a start.
	StartSeen time.Time
	// Resources are the actuated ones: those last passed to the runtime for this instance.
	Resources *v1.ResourceRequirements
	// ResourcesUncertain is true if the runtime may have others, because an update failed or an earlier agent made it.
	ResourcesUncertain bool
	// LogLinked is true once the link in /var/log/containers exists.
	LogLinked bool
	// KillOrder is set once the plan has decided to stop the instance.
	KillOrder *KillOrder
	// PreStopDone is true once its preStop hook has ended.
	PreStopDone bool
	// Signalled is true once the runtime can be assumed to have sent the stop signal.
	Signalled bool
	// SandboxStopped is true once StopPodSandbox has succeeded, and so the network is torn down.
	SandboxStopped bool
	// SocketHookExempt is true of a sandbox for which ExemptFromSocketHook has succeeded.
	SocketHookExempt bool
}

// A KillOrder is the decision to stop an instance.
type KillOrder struct {
	// Cause is the text of the Killing event.
	Cause string
	// Grace is the grace period, and Deadline is when it ends.
	Grace    time.Duration
	Deadline time.Time
	// ForceRestart is true if the container is restarted whatever its exit code.
	ForceRestart bool
	// Kill is true if it gets neither its hook nor SIGTERM.
	Kill bool
	// KeepReady is true if readiness still follows the probe. That holds only for a deleted pod, whose endpoints
	// are marked as terminating and may still drain connections.
	KeepReady bool
}

// FailureOf returns the last failure of an action, if that had the same arguments.
func (s *State) FailureOf(action Action) (Failure, bool) {
	failure, failed := s.Failures[action.Key()]
	return failure, failed && failure.Action == action
}

// busy reports whether an action of one of the kinds is under way.
func (s *State) busy(kinds ...Kind) bool {
	for key := range s.Running {
		if slices.Contains(kinds, key.Kind) {
			return true
		}
	}
	return false
}
