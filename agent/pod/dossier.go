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

// A Diagnostics is all that a worker can tell of its pod.
type Diagnostics struct {
	// Pod has its current status.
	Pod *v1.Pod
	// AwaitedSource names what must answer before the pod gets a worker. If it is set, only Pod is.
	AwaitedSource Source
	// Seen is when this run of the agent first heard of it. Admitted is zero until it is.
	Seen, Admitted time.Time
	// Terminating is true of a pod that starts nothing more, and Gone of one that its source no longer has.
	Terminating, Gone, Released bool
	// WaitsFor names the pods whose room it waits for.
	WaitsFor []string
	// RuntimeRead is the last look at the runtime, and Held what the last one that succeeded found.
	RuntimeRead steps.Step
	Runtime     cri.Pod
	// Attempts holds the latest try of each action.
	Attempts []Attempt
	// Containers are by name.
	Containers map[string]ContainerDiagnostics
	// Unpublished is true while the API lacks its latest status.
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

// Attempt is the latest try of an action.
type Attempt struct {
	Action plan.Action
	steps.Step
	// Failure is set while the action's last try stands failed, also during the next.
	Failure *plan.Failure
}

// ContainerDiagnostics is what a container's status does not say.
type ContainerDiagnostics struct {
	// RestartAt is set during a back-off.
	RestartAt time.Time
	// KillCause is the node's reason to stop its latest run, if it had one.
	KillCause string
	// ProbeMessage is what a failing probe has found in that run.
	ProbeMessage string
	// PostStartError is the error of that run's postStart hook.
	PostStartError string
}

// A try is one go at an action.
type try struct {
	action plan.Action
	record *steps.Recorder
}

// remember keeps a try that has ended, in place of the last of its kind. Views
// share the history, so it is never changed in place.
func (w *worker) remember(ended try) {
	at := slices.IndexFunc(w.history, func(t try) bool {
		return t.action.Kind == ended.action.Kind && t.action.Container == ended.action.Container
	})
	if at < 0 {
		w.history = append(slices.Clip(w.history), ended)
		return
	}
	// The first mount says more than the refreshes that follow it.
	if ended.action.Kind != plan.Mount || ended.record.Step().Error != "" || w.history[at].record.Step().Error != "" {
		w.history = slices.Clone(w.history)
		w.history[at] = ended
	}
}

// A trail is the part of a view that only a dossier needs.
type trail struct {
	admittedAt       time.Time
	ending           bool
	history, running []try
	failures         []plan.Failure
	containers       map[string]ContainerDiagnostics
}

func (w *worker) trail() trail {
	s := &w.state
	t := trail{admittedAt: w.admittedAt, ending: s.Termination() != nil, history: w.history, failures: slices.Collect(maps.Values(s.Failures))}
	for key, step := range s.Running {
		t.running = append(t.running, try{step.Action, w.tasks[key].record})
	}
	for c := range podspec.Containers(s.Pod) {
		run := s.Latest(c.Name)
		if run == nil {
			continue
		}
		news := ContainerDiagnostics{PostStartError: s.Local[run.ID].PostStartError}
		if until, waiting := s.BackingOff(c, run); waiting {
			news.RestartAt = until
		}
		if note := s.Local[run.ID]; note.KillOrder != nil {
			news.KillCause, news.ProbeMessage = note.KillOrder.Cause, note.ProbeMessage
		}
		if news != (ContainerDiagnostics{}) {
			if t.containers == nil {
				t.containers = map[string]ContainerDiagnostics{}
			}
			t.containers[c.Name] = news
		}
	}
	return t
}

// Diagnostics returns one for each pod, those that are only being removed included.
// It waits for no worker, so it answers whatever hangs.
func (p *Pool) Diagnostics() []Diagnostics {
	all := p.podsWithoutWorker()
	for _, w := range p.allWorkers() {
		all = append(all, w.dossier())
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
	for uid, resident := range p.runtimePods {
		if p.workers[uid] == nil {
			d := Diagnostics{Pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: resident.Namespace, Name: resident.Name, UID: uid}}, AwaitedSource: SourceAPI}
			if resident.Static {
				d.AwaitedSource = SourceManifest
			}
			all = append(all, d)
		}
	}
	return all
}

func (w *worker) dossier() Diagnostics {
	v := w.snapshot.Load()
	d := Diagnostics{
		Pod: v.pod, Seen: w.seen, Admitted: v.admittedAt, Terminating: v.ending, Gone: v.gone, Released: v.released,
		Runtime: v.runtime, Containers: map[string]ContainerDiagnostics{}, Unpublished: w.publisher.Busy(),
	}
	if reading := w.reading.Load(); reading != nil {
		d.RuntimeRead = reading.Step()
	}
	if !v.admitted && !v.ending {
		d.WaitsFor = w.ledger.lingering()
	}
	for _, t := range slices.Concat(v.history, v.running) {
		work := Attempt{Action: t.action, Step: t.record.Step()}
		if at := slices.IndexFunc(v.failures, func(f plan.Failure) bool { return f.Action == t.action && f.Message != "" }); at >= 0 {
			work.Failure = &v.failures[at]
		}
		d.Attempts = slices.DeleteFunc(d.Attempts, func(w Attempt) bool { return w.Kind == work.Kind && w.Subject == work.Subject })
		d.Attempts = append(d.Attempts, work)
	}
	maps.Copy(d.Containers, v.containers)
	for _, run := range v.runtime.Containers {
		if finding := w.Probes.Finding(run.ID); finding != "" {
			news := d.Containers[run.Name]
			news.ProbeMessage = finding
			d.Containers[run.Name] = news
		}
	}
	return d
}
