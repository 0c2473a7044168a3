// Package diagnosis owns the wire format of `keelson why`: the Report, and the path of the socket that serves it.
package diagnosis

import (
	"fmt"
	"time"
)

// Socket is the daemon's Unix socket, which only root may use.
const Socket = "/run/keelson/keelson.sock"

// A Report explains one pod, Service or node. Its JSON form is a stable API: fields may be added, and are never renamed
// or removed.
type Report struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Node      string `json:"node"`
	// Status is one word, such as a pod's phase.
	Status string `json:"status"`
	// Problem is nil if no step is blocked.
	Problem *Problem `json:"problem,omitempty"`
	// Untried names the checks that could not be run. The object is known to be fine only if this is empty and Problem
	// is nil.
	Untried []string `json:"untried,omitempty"`
	Steps   []Step   `json:"steps,omitempty"`
	// Signals are a node's eviction signals.
	Signals []Signal `json:"signals,omitempty"`
}

// A Problem describes the first step that fails or blocks.
type Problem struct {
	// Step is the name of the step that blocks.
	Step    string `json:"step"`
	Summary string `json:"summary"`
	// Cause is the underlying error, as the runtime, kernel or API server gave it.
	Cause   string    `json:"cause,omitempty"`
	Remedy  string    `json:"remedy,omitempty"`
	RetryAt time.Time `json:"retryAt,omitzero"`
	// Log holds the last lines of a container that has failed.
	Log []string `json:"log,omitempty"`
}

// A State is a step's progress.
type State string

// The states.
const (
	Done    State = "done"
	Running State = "running"
	Failed  State = "failed"
)

// A Step is one stage of a pod's start, or one check of a Service or node.
type Step struct {
	Name    string    `json:"name"`
	State   State     `json:"state"`
	Started time.Time `json:"started,omitzero"`
	Seconds float64   `json:"seconds,omitempty"`
	Note    string    `json:"note,omitempty"`
	Parts   []Step    `json:"parts,omitempty"`
}

// A Signal compares one eviction signal with its threshold. Its amounts are in its Unit.
type Signal struct {
	Name      string `json:"name"`
	Unit      string `json:"unit"`
	Available int64  `json:"available"`
	Capacity  int64  `json:"capacity"`
	Threshold int64  `json:"threshold"`
	Soft      bool   `json:"soft"`
	// Headroom is negative once the threshold has been crossed.
	Headroom int64 `json:"headroom"`
	// Next is the pod that would be evicted first, as namespace/name.
	Next string `json:"next,omitempty"`
}

// MapText replaces each text in the report that may come from a pod or a runtime with the result of edit.
func (r *Report) MapText(edit func(string) string) {
	texts := []*string{&r.Kind, &r.Namespace, &r.Name, &r.Node, &r.Status}
	if p := r.Problem; p != nil {
		texts = append(texts, &p.Step, &p.Summary, &p.Cause, &p.Remedy)
		for i := range p.Log {
			texts = append(texts, &p.Log[i])
		}
	}
	for i := range r.Untried {
		texts = append(texts, &r.Untried[i])
	}
	for i := range r.Signals {
		texts = append(texts, &r.Signals[i].Name, &r.Signals[i].Next)
	}
	for _, text := range texts {
		*text = edit(*text)
	}
	editSteps(r.Steps, edit)
}

func editSteps(steps []Step, edit func(string) string) {
	for i := range steps {
		s := &steps[i]
		s.Name, s.State, s.Note = edit(s.Name), State(edit(string(s.State))), edit(s.Note)
		editSteps(s.Parts, edit)
	}
}

// FormatDuration formats a duration with about two significant figures.
func FormatDuration(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%dms", d.Milliseconds())
	case d < 10*time.Second:
		return d.Round(100 * time.Millisecond).String()
	default:
		return d.Round(time.Second).String()
	}
}
