// Package diagnose serves the reports of `keelson why`. For a pod, a Service or the node it lists the steps in
// order, and names the first that has a problem. The methods of Sources gather the facts, and the explain
// functions, which do no I/O, turn them into a report.
package diagnose

import (
	"cmp"
	"strings"
	"time"

	"keelson/internal/diagnosis"
	"keelson/internal/steps"
)

// A chain builds a report from steps in order. The report's problem is that of the first step that has one.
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

// check adds a step, which has failed if problem is not nil.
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
