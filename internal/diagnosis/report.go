// Package diagnosis owns the report with which the daemon answers `keelson why`, and the socket where it does.
package diagnosis

import (
	"fmt"
	"time"
)

// Socket is where the daemon answers root on the node itself.
const Socket = "/run/keelson/keelson.sock"

// A Report explains one pod, Service or node. Its JSON form is a promise to users:
// fields are added, and never renamed or removed.
type Report struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Node      string `json:"node"`
	// Status is one word, such as a pod's phase.
	Status string `json:"status"`
	// Problem is nil if nothing was found in the way.
	Problem *Problem `json:"problem,omitempty"`
	// Untried names what could be in the way and was not tried. Without a Problem, only an empty list is an all-clear.
	Untried []string `json:"untried,omitempty"`
	Steps   []Step   `json:"steps,omitempty"`
	// Signals are those of a node's eviction.
	Signals []Signal `json:"signals,omitempty"`
}

// A Problem is the first link of the chain that does not hold.
type Problem struct {
	// Step is the name of the step that blocks.
	Step    string `json:"step"`
	Summary string `json:"summary"`
	// Cause is the underlying error, in the words of whatever gave it.
	Cause   string    `json:"cause,omitempty"`
	Remedy  string    `json:"remedy,omitempty"`
	RetryAt time.Time `json:"retryAt,omitzero"`
	// Log holds the last lines of a container that has failed.
	Log []string `json:"log,omitempty"`
}

// A State is how a step stands.
type State string

// The states.
const (
	Done    State = "done"
	Running State = "running"
	Failed  State = "failed"
)

// A Step is one link of the chain.
type Step struct {
	Name    string    `json:"name"`
	State   State     `json:"state"`
	Started time.Time `json:"started,omitzero"`
	Seconds float64   `json:"seconds,omitempty"`
	Note    string    `json:"note,omitempty"`
	Parts   []Step    `json:"parts,omitempty"`
}

// A Signal is how near a node is to one kind of eviction. Its amounts are in its Unit.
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

// Edit passes every text in the report that a pod or a runtime may have had a say in through a function.
func (r *Report) Edit(edit func(string) string) {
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

// Span words a duration to about two figures.
func Span(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%dms", d.Milliseconds())
	case d < 10*time.Second:
		return d.Round(100 * time.Millisecond).String()
	default:
		return d.Round(time.Second).String()
	}
}
