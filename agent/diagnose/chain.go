// Package diagnose owns the answers of `keelson why`: from what the agent knows of a
// pod, a Service or the node, it finds the first link that does not hold. The
// reasoning is pure; only handler.go gathers facts.
package diagnose

import (
	"cmp"
	"strings"
	"time"

	"keelson/internal/diagnosis"
	"keelson/internal/steps"
)

// A chain collects steps in order. Its problem is the first that one of them has.
type chain struct {
	diagnosis.Report
	now time.Time
}

func (c *chain) add(step diagnosis.Step, problem *diagnosis.Problem) {
	c.Steps = append(c.Steps, step)
	if problem != nil && c.Problem == nil {
		problem.Step = cmp.Or(problem.Step, step.Name)
		c.Problem = problem
	}
}

// check adds a step that holds unless it has a problem.
func (c *chain) check(name, note string, problem *diagnosis.Problem) {
	step := diagnosis.Step{Name: name, State: diagnosis.Done, Note: note}
	if problem != nil {
		step.State = diagnosis.Failed
	}
	c.add(step, problem)
}

// span returns a step that has a duration. end is zero while it lasts.
func (c *chain) span(name string, state diagnosis.State, start, end time.Time, note string) diagnosis.Step {
	if end.IsZero() {
		end = c.now
	}
	step := diagnosis.Step{Name: name, State: state, Note: note}
	if !start.IsZero() {
		step.Started, step.Seconds = start, max(end.Sub(start), 0).Seconds()
	}
	return step
}

func (c *chain) step(s steps.Step) diagnosis.Step {
	step := c.span(strings.TrimSpace(s.Kind+" "+s.Subject), diagnosis.Done, s.Start, s.End, s.Error)
	if s.End.IsZero() {
		step.State, step.Note = diagnosis.Running, s.Progress
	} else if s.Error != "" {
		step.State = diagnosis.Failed
	}
	for _, part := range s.Parts {
		step.Parts = append(step.Parts, c.step(part))
	}
	return step
}
