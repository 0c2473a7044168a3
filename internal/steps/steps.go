// Package steps records the work done for a pod: what ran, when, and how it ended.
// Waiting messages, metrics, traces and `keelson why` all read this one record.
//
// The step under way travels in the context, so that code at any depth can say what
// it waits for. Without one, Start and Report do nothing.
package steps

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"
)

// A Step is one piece of work.
type Step struct {
	// Kind is one of a few fixed words, such as "pull". Subject tells steps of a kind apart.
	Kind, Subject string
	// End is zero while the step is under way.
	Start, End time.Time
	// Progress is the step's latest progress message.
	Progress string
	// Error is empty unless it failed.
	Error string
	// Parts are the steps within it, the latest of each kind and subject.
	Parts []Step
}

// Doing returns the progress of the step's running parts, or else its own.
func (s Step) Doing() string {
	var parts []string
	for _, part := range s.Parts {
		if part.End.IsZero() {
			text := strings.TrimSpace(part.Kind + " " + part.Subject)
			if doing := part.Doing(); doing != "" {
				text += ": " + doing
			}
			parts = append(parts, text)
		}
	}
	return cmp.Or(strings.Join(parts, "; "), s.Progress)
}

// A Recorder holds a step while it runs. Any goroutine may read it.
type Recorder struct {
	mu    sync.Mutex
	step  Step
	parts []*Recorder
}

type key struct{}

// Record begins a step that is part of no other.
func Record(ctx context.Context, kind, subject string) (context.Context, *Recorder) {
	r := &Recorder{step: Step{Kind: kind, Subject: subject, Start: time.Now()}}
	return context.WithValue(ctx, key{}, r), r
}

// Start begins a step within that of ctx, and returns the function that ends it.
func Start(ctx context.Context, kind, subject string) (context.Context, func(error)) {
	parent, _ := ctx.Value(key{}).(*Recorder)
	if parent == nil {
		return ctx, func(error) {}
	}
	ctx, r := Record(ctx, kind, subject)
	parent.mu.Lock()
	defer parent.mu.Unlock()
	// Kind and Subject never change, so they need no lock.
	parent.parts = slices.DeleteFunc(parent.parts, func(part *Recorder) bool { return part.step.Kind == kind && part.step.Subject == subject })
	parent.parts = append(parent.parts, r)
	return ctx, r.End
}

// Report says what the step of ctx is doing now, in a phrase such as "waiting for the disk to be attached".
func Report(ctx context.Context, format string, args ...any) {
	if r, _ := ctx.Value(key{}).(*Recorder); r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.step.Progress = fmt.Sprintf(format, args...)
	}
}

// End ends the step. err is nil if it succeeded.
func (r *Recorder) End(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.step.End = time.Now()
	if err != nil {
		r.step.Error = err.Error()
	}
}

// Step returns a copy of the step and its parts.
func (r *Recorder) Step() Step {
	r.mu.Lock()
	defer r.mu.Unlock()
	step := r.step
	for _, part := range r.parts {
		step.Parts = append(step.Parts, part.Step())
	}
	return step
}
