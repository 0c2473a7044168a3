package pod

import (
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/internal/steps"
)

// Diagnostics is what `keelson why` reads of one pod.
type Diagnostics struct {
	// Pod has its current status.
	Pod *v1.Pod
	// AwaitedSource is set if the pod has no worker, because that source has not been read. Then only Pod is set too.
	AwaitedSource Source
	// Seen is when this process first saw the pod. Admitted is zero until its admission.
	Seen, Admitted time.Time
	// Terminating is true of a pod that starts no more containers, and Gone of one that its source no longer has.
	Terminating, Gone, Released bool
	// WaitsFor names the terminating pods whose resources it may need for its admission.
	WaitsFor []string
	// RuntimeRead is the latest read of the runtime, and Runtime the result of the latest that succeeded.
	RuntimeRead steps.Step
	Runtime     cri.Pod
	// Attempts holds the latest attempt at each action.
	Attempts []Attempt
	// Containers are by name.
	Containers map[string]ContainerDiagnostics
	// Unpublished is true while the API server lacks its latest status.
	Unpublished bool
}

// A Source is where the agent learns of pods.
type Source string

// The sources.
const (
	SourceRuntime  Source = "the container runtime"
	SourceAPI      Source = "the API server"
	SourceManifest Source = "its manifest"
)

// An Attempt is one run of an action.
type Attempt struct {
	Action plan.Action
	steps.Step
	// Failure is set from a failure of the action until it succeeds, so also during a retry.
	Failure *plan.Failure
}

// ContainerDiagnostics is what is known of a container's latest instance, and its status does not say.
type ContainerDiagnostics struct {
	// RestartAt is set during a back-off.
	RestartAt time.Time
	// KillCause is set if the node stopped the instance.
	KillCause string
	// ProbeMessage is the output of a failing probe.
	ProbeMessage   string
	PostStartError string
}

func containerDiagnostics(s *plan.State) map[string]ContainerDiagnostics {
	all := map[string]ContainerDiagnostics{}
	for c := range podspec.Containers(s.Pod) {
		instance := s.Latest(c.Name)
		if instance == nil {
			continue
		}
		local := s.Local[instance.ID]
		d := ContainerDiagnostics{PostStartError: local.PostStartError}
		if until, waiting := s.BackingOff(c, instance); waiting {
			d.RestartAt = until
		}
		if local.KillOrder != nil {
			d.KillCause, d.ProbeMessage = local.KillOrder.Cause, local.ProbeMessage
		}
		if d != (ContainerDiagnostics{}) {
			all[c.Name] = d
		}
	}
	return all
}

// Diagnostics describes each pod, also one that is only being cleaned up. It waits for no worker, so it answers even if one hangs.
func (p *Pool) Diagnostics() []Diagnostics {
	all := p.podsWithoutWorker()
	for _, w := range p.allWorkers() {
		all = append(all, w.diagnostics())
	}
	slices.SortFunc(all, func(a, b Diagnostics) int { return a.Seen.Compare(b.Seen) })
	return all
}

// podsWithoutWorker covers the pods that are known and have no worker, as after a start during an outage.
func (p *Pool) podsWithoutWorker() (all []Diagnostics) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.runtimePods == nil {
		for _, pod := range slices.AppendSeq(slices.Collect(maps.Values(p.static)), maps.Values(p.api)) {
			all = append(all, Diagnostics{Pod: pod, AwaitedSource: SourceRuntime})
		}
	}
	for uid, listed := range p.runtimePods {
		if p.workers[uid] == nil {
			d := Diagnostics{Pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: listed.Namespace, Name: listed.Name, UID: uid}}, AwaitedSource: SourceAPI}
			if listed.Static {
				d.AwaitedSource = SourceManifest
			}
			all = append(all, d)
		}
	}
	return all
}

func (w *worker) diagnostics() Diagnostics {
	v := w.snapshot.Load()
	d := Diagnostics{
		Pod: v.pod, Seen: w.firstSeen, Admitted: v.admittedAt, Terminating: v.terminating, Gone: v.gone, Released: v.released,
		Runtime: v.runtime, Containers: maps.Clone(v.containers), Unpublished: w.publisher.Busy(),
	}
	if read := w.runtimeRead.Load(); read != nil {
		d.RuntimeRead = read.Step()
	}
	if !v.admitted && !v.terminating {
		d.WaitsFor = w.allocator.Terminating()
	}
	for _, a := range v.attempts {
		latest := Attempt{Action: a.action, Step: a.recorder.Step()}
		if i := slices.IndexFunc(v.failures, func(f plan.Failure) bool { return f.Action == a.action && f.Message != "" }); i >= 0 {
			latest.Failure = &v.failures[i]
		}
		d.Attempts = slices.DeleteFunc(d.Attempts, func(old Attempt) bool { return old.Kind == latest.Kind && old.Subject == latest.Subject })
		d.Attempts = append(d.Attempts, latest)
	}
	for _, instance := range v.runtime.Containers {
		if message := w.deps.Probes.FailureMessage(instance.ID); message != "" {
			c := d.Containers[instance.Name]
			c.ProbeMessage = message
			d.Containers[instance.Name] = c
		}
	}
	return d
}
