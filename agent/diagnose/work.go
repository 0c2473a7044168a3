package diagnose

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"keelson/agent/pod"
	"keelson/agent/pod/plan"
	"keelson/internal/diagnosis"
	"keelson/internal/steps"
)

// moment is how long routine work may take before it counts as being in the way.
const moment = 2 * time.Second

// work adds the actions of some kinds, on one container or on the pod itself.
func (c *podChain) work(container string, kinds ...plan.Kind) {
	for _, kind := range kinds {
		if i := slices.IndexFunc(c.Work, func(w pod.Work) bool { return w.Action.Kind == kind && w.Action.Container == container }); i >= 0 {
			step := c.step(c.Work[i].Step)
			if failure := c.Work[i].Failure; failure != nil && failure.Count > 1 {
				step.Note = fmt.Sprintf("%d tries: %s", failure.Count, failure.Message)
			}
			c.add(step, c.obstacle(c.Work[i]))
		}
	}
}

// obstacle returns nil unless an action is in the pod's way.
func (c *podChain) obstacle(w pod.Work) *diagnosis.Problem {
	waited, running := c.now.Sub(w.Start), w.End.IsZero()
	switch {
	case c.Ending && w.Action.Kind < plan.PreStop && !running:
		return nil // it no longer matters
	case !running && w.Failure != nil && c.overtaken(w):
		return nil
	case w.Failure != nil && (!running || waited < moment):
		problem := &diagnosis.Problem{Summary: "it cannot " + w.Action.String(), Cause: unwrapped(w.Failure.Message), RetryAt: w.Failure.RetryAt}
		problem.Remedy, problem.Step = failureRemedy(w.Action.Kind, problem.Cause), failedPart(w.Step)
		if restart := c.Containers[w.Action.Container].RestartAt; w.Action.Kind == plan.Start && restart.After(problem.RetryAt) {
			problem.RetryAt = restart
		}
		return problem
	case !running || waited < moment && c.routine(w.Action.Kind):
		return nil
	}
	problem := &diagnosis.Problem{
		Summary: fmt.Sprintf("it has waited %s to %s", diagnosis.Span(waited), w.Action), Cause: w.Doing(), Step: failedPart(w.Step),
	}
	if w.Failure != nil {
		problem.Cause = strings.TrimPrefix(problem.Cause+"; the last try: "+unwrapped(w.Failure.Message), "; ")
	}
	if waited >= moment {
		problem.Remedy = cmp.Or(failureRemedy(w.Action.Kind, problem.Cause), slownessRemedy(w.Action.Kind))
	}
	if left := w.Action.By.Sub(c.now); left > 0 {
		problem.Cause = fmt.Sprintf("it was sent SIGTERM and still runs; it is killed in %s", diagnosis.Span(left))
	}
	if news := c.Containers[w.Action.Container]; !c.Ending && news.Stopped != "" && (w.Action.Kind == plan.PreStop || w.Action.Kind == plan.Stop) {
		problem.Cause = strings.TrimSuffix(news.Stopped+"; "+problem.Cause, "; ")
	}
	return problem
}

// overtaken reports whether a failed action is no longer wanted. A call that timed out may
// have taken effect after all, and a resize may have been taken back.
func (c *podChain) overtaken(w pod.Work) bool {
	switch w.Action.Kind {
	case plan.Pull:
		return false // an early one waits for its container's turn
	case plan.RunSandbox:
		return c.hasSandbox()
	default:
		return c.now.Sub(w.Failure.RetryAt) > plan.Patience
	}
}

// routine reports whether work of a kind goes on beside whatever else is the matter.
func (c *podChain) routine(kind plan.Kind) bool {
	return c.Status == "Ready" || kind == plan.Mount && (c.Status == "NotReady" || len(c.Held.Containers) > 0)
}

// unwrapped drops what statuses put before the runtime's own words, for those who search for it.
func unwrapped(message string) string {
	return regexp.MustCompile(`^(Back-off pulling image "[^"]*": ErrImagePull: )?(rpc error: code = \w+ desc = )?`).ReplaceAllString(message, "")
}

// failedPart names the first part of a step that has failed or not ended, if any has.
func failedPart(s steps.Step) string {
	if i := slices.IndexFunc(s.Parts, func(p steps.Step) bool { return p.Error != "" || p.End.IsZero() }); i >= 0 {
		return strings.TrimSpace(s.Parts[i].Kind + " " + s.Parts[i].Subject)
	}
	return ""
}
