package diagnose

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"keelson/agent/pod"
	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/internal/diagnosis"
	"keelson/internal/steps"
)

// routineDuration is how long an action may run before it is reported as a problem.
const routineDuration = 2 * time.Second

// attempts adds the latest attempts at actions of some kinds, on one container or on the pod itself.
func (c *podChain) attempts(container string, kinds ...plan.Kind) {
	for _, kind := range kinds {
		if i := slices.IndexFunc(c.Attempts, func(a pod.Attempt) bool { return a.Action.Kind == kind && a.Action.Container == container }); i >= 0 {
			step := c.step(c.Attempts[i].Step)
			if failure := c.Attempts[i].Failure; failure != nil && failure.Count > 1 {
				step.Note = fmt.Sprintf("%d tries: %s", failure.Count, failure.Message)
			}
			c.add(step, c.attemptProblem(c.Attempts[i]))
		}
	}
}

// attemptProblem returns nil unless an attempt has failed or is what the pod waits for.
func (c *podChain) attemptProblem(a pod.Attempt) *diagnosis.Problem {
	waited, running := c.now.Sub(a.Start), a.End.IsZero()
	switch {
	case !running && (a.Failure == nil || c.Terminating && a.Action.Kind < plan.PreStop || c.obsolete(a)):
		return nil // it has succeeded, or no longer matters
	case a.Failure != nil && (!running || waited < routineDuration):
		problem := &diagnosis.Problem{Summary: "it cannot " + a.Action.String(), Cause: trimErrorPrefix(a.Failure.Message), RetryAt: a.Failure.RetryAt}
		problem.Remedy, problem.Step = failureRemedy(a.Action.Kind, problem.Cause), failedPart(a.Step)
		if restart := c.Containers[a.Action.Container].RestartAt; a.Action.Kind == plan.Start && restart.After(problem.RetryAt) {
			problem.RetryAt = restart
		}
		return problem
	case waited < routineDuration && c.routine(a.Action.Kind):
		return nil
	}
	problem := &diagnosis.Problem{
		Summary: fmt.Sprintf("it has waited %s to %s", diagnosis.FormatDuration(waited), a.Action), Cause: a.Doing(), Step: failedPart(a.Step),
	}
	if a.Failure != nil {
		problem.Cause = strings.TrimPrefix(problem.Cause+"; the last try: "+trimErrorPrefix(a.Failure.Message), "; ")
	}
	if waited >= routineDuration {
		problem.Remedy = cmp.Or(failureRemedy(a.Action.Kind, problem.Cause), slownessRemedy(a.Action.Kind))
	}
	if cause, found := strings.CutPrefix(a.Doing(), actions.PolicyStep+": "); found {
		problem.Cause, problem.Remedy = policyRemedy(cause)
	}
	if left := a.Action.Deadline.Sub(c.now); left > 0 && a.Action.Kind == plan.Stop {
		problem.Cause = fmt.Sprintf("it was sent SIGTERM and still runs; it is killed in %s", diagnosis.FormatDuration(left))
	}
	if info := c.Containers[a.Action.Container]; !c.Terminating && info.KillCause != "" && (a.Action.Kind == plan.PreStop || a.Action.Kind == plan.Stop) {
		problem.Cause = strings.TrimSuffix(info.KillCause+"; "+problem.Cause, "; ")
	}
	return problem
}

// obsolete reports whether a failed action is no longer wanted. A call that timed out may
// have taken effect after all, and a resize may have been taken back.
func (c *podChain) obsolete(a pod.Attempt) bool {
	switch a.Action.Kind {
	case plan.Pull:
		return false // a failed early pull is retried when its container is due
	case plan.RunSandbox:
		return c.hasSandbox()
	default:
		return c.now.Sub(a.Failure.RetryAt) > plan.SlowThreshold
	}
}

// routine reports whether an action of a kind is background work, which the pod does not wait for.
func (c *podChain) routine(kind plan.Kind) bool {
	return c.Status == "Ready" || kind == plan.Mount && (c.Status == "NotReady" || len(c.Runtime.Containers) > 0)
}

// trimErrorPrefix drops the back-off and gRPC prefixes, which leaves the runtime's own message.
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
