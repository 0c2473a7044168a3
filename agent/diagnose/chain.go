// Package diagnose serves the reports of `keelson why`. For a pod, a Service or the node it lists the steps in
// order, and names the first that has a problem. The methods of Sources gather the facts, and the explain
// functions, which do no I/O, turn them into a report.
package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/diagnosis"
	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/internal/writes"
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

// writesOf picks a pod's failures. The API knows a static pod by its name, under another UID.
func writesOf(pod *v1.Pod, all []writes.Failure) []writes.Failure {
	return slices.DeleteFunc(slices.Clone(all), func(f writes.Failure) bool {
		return f.Pod != pod.UID && (f.Target != writes.API || f.Pod != "" || f.Object != podspec.Name(pod).String())
	})
}

// withFailingWrites adds a step for the oldest failure of each kind.
func withFailingWrites(report diagnosis.Report, failures []writes.Failure, now time.Time) diagnosis.Report {
	c, count := chain{report, now}, map[string]int{}
	for _, f := range failures {
		count[f.Kind]++
	}
	for _, f := range failures {
		if count[f.Kind] == 0 {
			continue
		}
		subject := f.String()
		if others := count[f.Kind] - 1; others > 0 {
			subject += fmt.Sprintf(" and %d more", others)
		}
		delete(count, f.Kind)
		problem := &diagnosis.Problem{
			Summary: fmt.Sprintf("a write to %s has failed %d times in %s: %s", f.Target, f.Tries, diagnosis.FormatDuration(now.Sub(f.Since)), subject),
			Cause:   f.Err.Error(), Remedy: "Keelson keeps trying; remove the cause on the node",
		}
		if f.Target == writes.API {
			problem.Remedy = "Keelson keeps trying; look at the API server, its admission policies and webhooks, and this node's rights"
		}
		c.add(c.span("write "+f.Kind, diagnosis.Failed, f.Since, time.Time{}, f.Err.Error()), problem)
	}
	return c.Report
}
