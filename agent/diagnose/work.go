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

// routineDuration is how long routine work may take before it counts as being in the way.
const routineDuration = 2 * time.Second

// attempts adds the actions of some kinds, on one container or on the pod itself.
func (c *podChain) attempts(container string, kinds ...plan.Kind) {
	for _, kind := range kinds {
		if i := slices.IndexFunc(c.Attempts, func(w pod.Attempt) bool { return w.Action.Kind == kind && w.Action.Container == container }); i >= 0 {
			step := c.step(c.Attempts[i].Step)
			if failure := c.Attempts[i].Failure; failure != nil && failure.Count > 1 {
				step.Note = fmt.Sprintf("%d tries: %s", failure.Count, failure.Message)
			}
			c.add(step, c.attemptProblem(c.Attempts[i]))
		}
	}
}

// attemptProblem returns nil unless an action is in the pod's way.
func (c *podChain) attemptProblem(w pod.Attempt) *diagnosis.Problem {
	waited, running := c.now.Sub(w.Start), w.End.IsZero()
	switch {
	case c.Terminating && w.Action.Kind < plan.PreStop && !running:
		return nil // it no longer matters
	case !running && w.Failure != nil && c.obsolete(w):
		return nil
	case w.Failure != nil && (!running || waited < routineDuration):
		problem := &diagnosis.Problem{Summary: "it cannot " + w.Action.String(), Cause: trimErrorPrefix(w.Failure.Message), RetryAt: w.Failure.RetryAt}
		problem.Remedy, problem.Step = failureRemedy(w.Action.Kind, problem.Cause), failedPart(w.Step)
		if restart := c.Containers[w.Action.Container].RestartAt; w.Action.Kind == plan.Start && restart.After(problem.RetryAt) {
			problem.RetryAt = restart
		}
		return problem
	case !running || waited < routineDuration && c.routine(w.Action.Kind):
		return nil
	}
	problem := &diagnosis.Problem{
		Summary: fmt.Sprintf("it has waited %s to %s", diagnosis.Span(waited), w.Action), Cause: w.Doing(), Step: failedPart(w.Step),
	}
	if w.Failure != nil {
		problem.Cause = strings.TrimPrefix(problem.Cause+"; the last try: "+trimErrorPrefix(w.Failure.Message), "; ")
	}
	if waited >= routineDuration {
		problem.Remedy = cmp.Or(failureRemedy(w.Action.Kind, problem.Cause), slownessRemedy(w.Action.Kind))
	}
	if left := w.Action.Deadline.Sub(c.now); left > 0 {
		problem.Cause = fmt.Sprintf("it was sent SIGTERM and still runs; it is killed in %s", diagnosis.Span(left))
	}
	if news := c.Containers[w.Action.Container]; !c.Terminating && news.KillCause != "" && (w.Action.Kind == plan.PreStop || w.Action.Kind == plan.Stop) {
		problem.Cause = strings.TrimSuffix(news.KillCause+"; "+problem.Cause, "; ")
	}
	return problem
}

// obsolete reports whether a failed action is no longer wanted. A call that timed out may
// have taken effect after all, and a resize may have been taken back.
func (c *podChain) obsolete(w pod.Attempt) bool {
	switch w.Action.Kind {
	case plan.Pull:
		return false // an early one waits for its container's turn
	case plan.RunSandbox:
		return c.hasSandbox()
	default:
		return c.now.Sub(w.Failure.RetryAt) > plan.SlowThreshold
	}
}

// routine reports whether work of a kind goes on beside whatever else is the matter.
func (c *podChain) routine(kind plan.Kind) bool {
	return c.Status == "Ready" || kind == plan.Mount && (c.Status == "NotReady" || len(c.Runtime.Containers) > 0)
}

// trimErrorPrefix drops what statuses put before the runtime's own words, for those who search for it.
func trimErrorPrefix(message string) string {
	return regexp.MustCompile(`^(Back-off pulling image "[^"]*": ErrImagePull: )?(rpc error: code = \w+ desc = )?`).ReplaceAllString(message, "")
}

// failedPart names the first part of a step that has failed or not ended, if any has.
func failedPart(s steps.Step) string {
	if i := slices.IndexFunc(s.Parts, func(p steps.Step) bool { return p.Error != "" || p.End.IsZero() }); i >= 0 {
		return strings.TrimSpace(s.Parts[i].Kind + " " + s.Parts[i].Subject)
	}
	return ""
}
