// Package diagnose owns the answers of `keelson why`: from what the agent knows of a
// pod, a Service or the node, it finds the first link that does not hold. The
// reasoning is pure; only handler.go gathers facts.
package diagnose

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/plan"
	"keelson/agent/pod"
	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/why"
)

// moment is how long routine work may take before it counts as being in the way.
const moment = 2 * time.Second

// A chain collects steps in order. Its problem is the first that one of them has.
type chain struct {
	why.Report
	now time.Time
}

func (c *chain) add(step why.Step, problem *why.Problem) {
	c.Steps = append(c.Steps, step)
	if problem != nil && c.Problem == nil {
		problem.Step = cmp.Or(problem.Step, step.Name)
		c.Problem = problem
	}
}

// span returns a step that has a duration. end is zero while it lasts.
func (c *chain) span(name string, state why.State, start, end time.Time, note string) why.Step {
	if end.IsZero() {
		end = c.now
	}
	step := why.Step{Name: name, State: state, Note: note}
	if !start.IsZero() {
		step.Started, step.Seconds = start, max(end.Sub(start), 0).Seconds()
	}
	return step
}

type podChain struct {
	chain
	pod.Dossier
	// lastLines returns the end of a log file.
	lastLines func(path string) []string
}

func explainPod(d pod.Dossier, lastLines func(string) []string, now time.Time) why.Report {
	c := &podChain{chain{why.Report{Kind: "Pod", Namespace: d.Pod.Namespace, Name: d.Pod.Name, Status: podStatus(d)}, now}, d, lastLines}
	c.runtime()
	c.admission()
	c.work("", plan.SetCgroup, plan.Mount, plan.Assign, plan.RunSandbox)
	for container, role := range podspec.Containers(d.Pod) {
		c.work(container.Name, plan.Pull, plan.Start, plan.Resize)
		c.container(container, role)
	}
	for container := range podspec.Containers(d.Pod) {
		c.work(container.Name, plan.PreStop, plan.Stop, plan.RemoveContainer)
	}
	c.work("", plan.StopSandbox, plan.RemoveSandbox, plan.Release, plan.Purge)
	if c.leaving() {
		c.departure()
	} else {
		c.conditions()
	}
	return c.Report
}

// withNetworkCheck adds the outcome of CNI's CHECK. It comes last, since some plugins find fault with sound networks.
func withNetworkCheck(report why.Report, failure error) why.Report {
	c := chain{Report: report}
	if failure == nil {
		c.link("network check", "", nil)
	} else {
		c.link("network check", failure.Error(), &why.Problem{
			Summary: "its network is not as the CNI plugins made it", Cause: failure.Error(), Remedy: "delete the pod, so that its replacement gets a new network",
		})
	}
	return c.Report
}

func podStatus(d pod.Dossier) string {
	status := d.Pod.Status
	switch {
	case d.Gone || d.Pod.DeletionTimestamp != nil:
		return "Terminating"
	case status.Reason == "Evicted":
		return status.Reason
	case status.Phase != v1.PodRunning:
		return string(cmp.Or(status.Phase, v1.PodPending))
	case condition(status, v1.PodReady).Status == v1.ConditionTrue:
		return "Ready"
	default:
		return "NotReady"
	}
}

func condition(status v1.PodStatus, kind v1.PodConditionType) v1.PodCondition {
	if i := slices.IndexFunc(status.Conditions, func(c v1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return status.Conditions[i]
	}
	return v1.PodCondition{}
}

func (c *podChain) leaving() bool { return c.Status == "Terminating" }

func (c *podChain) runtime() {
	r := c.Reading
	const remedy = "look at the container runtime and its log; all that follows may be out of date"
	if r.Error != "" {
		c.add(c.span("runtime", why.Failed, r.Start, r.End, r.Error), &why.Problem{Summary: "the container runtime cannot be read", Cause: r.Error, Remedy: remedy})
	} else if waited := c.now.Sub(r.Start); !r.Start.IsZero() && r.End.IsZero() && waited > moment {
		c.add(c.span("runtime", why.Running, r.Start, r.End, ""), &why.Problem{Summary: "the container runtime has not answered for " + why.Span(waited), Remedy: remedy})
	}
}

// admission covers all of the node's verdicts on the pod as a whole.
func (c *podChain) admission() {
	status := c.Pod.Status
	var verdict *why.Problem
	if status.Phase == v1.PodFailed && status.Reason != "" && !c.leaving() {
		verdict = &why.Problem{Summary: "the node ended it", Cause: status.Message, Remedy: verdictRemedy(status.Reason, status.Message)}
	}
	switch {
	case verdict != nil && len(status.ContainerStatuses) == 0:
		verdict.Summary = "the node refused it"
		c.add(why.Step{Name: "admission", State: why.Failed, Note: status.Reason}, verdict)
	case verdict != nil:
		c.add(why.Step{Name: "eviction", State: why.Failed, Note: status.Reason}, verdict)
	case !c.Admitted.IsZero():
		c.add(c.span("admission", why.Done, c.Seen, c.Admitted, ""), nil)
	case !c.Ending:
		c.add(c.span("admission", why.Running, c.Seen, time.Time{}, ""), &why.Problem{
			Summary: "it waits for pods that are stopping to give back their room", Cause: strings.Join(c.Lingering, ", "),
			Remedy: "ask why those pods take long to stop",
		})
	}
}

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

func (c *chain) step(s steps.Step) why.Step {
	step := c.span(strings.TrimSpace(s.Kind+" "+s.Subject), why.Done, s.Start, s.End, s.Error)
	if s.End.IsZero() {
		step.State, step.Note = why.Running, s.Progress
	} else if s.Error != "" {
		step.State = why.Failed
	}
	for _, part := range s.Parts {
		step.Parts = append(step.Parts, c.step(part))
	}
	return step
}

// obstacle returns nil unless an action is in the pod's way.
func (c *podChain) obstacle(w pod.Work) *why.Problem {
	waited, running := c.now.Sub(w.Start), w.End.IsZero()
	switch {
	case c.Ending && w.Action.Kind < plan.PreStop && !running:
		return nil // it no longer matters
	case w.Failure != nil && (!running || waited < moment):
		problem := &why.Problem{Summary: "it cannot " + w.Action.String(), Cause: unwrapped(w.Failure.Message), RetryAt: w.Failure.RetryAt}
		problem.Remedy, problem.Step = failureRemedy(w.Action.Kind, problem.Cause), failedPart(w.Step)
		return problem
	case !running || c.Status == "Ready" && waited < moment:
		return nil
	}
	problem := &why.Problem{
		Summary: fmt.Sprintf("it has waited %s to %s", why.Span(waited), w.Action), Cause: w.Doing(), Step: failedPart(w.Step),
	}
	if w.Failure != nil {
		problem.Cause = strings.TrimPrefix(problem.Cause+"; the last try: "+unwrapped(w.Failure.Message), "; ")
	}
	if waited >= moment {
		problem.Remedy = cmp.Or(failureRemedy(w.Action.Kind, problem.Cause), slownessRemedy(w.Action.Kind))
	}
	if left := w.Action.By.Sub(c.now); left > 0 {
		problem.Cause = fmt.Sprintf("it was sent SIGTERM and still runs; it is killed in %s", why.Span(left))
	}
	return problem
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

// departure adds what keeps a pod in the API once nothing of it is left on the node.
func (c *podChain) departure() {
	switch finalizers := c.Pod.Finalizers; {
	case !c.Released || c.Gone:
	case c.Unpublished:
		c.add(why.Step{Name: "report", State: why.Running}, &why.Problem{
			Summary: "it has stopped, and the API server has not yet accepted that", Remedy: "run `keelson why node`, and look at the API server",
		})
	case len(finalizers) > 0:
		c.add(why.Step{Name: "finalizers", State: why.Running, Note: strings.Join(finalizers, ", ")}, &why.Problem{
			Summary: "it has stopped, and only its finalizers keep it", Cause: strings.Join(finalizers, ", "),
			Remedy: "look at the controller that owns each finalizer; remove one by hand only if its controller is gone",
		})
	}
}

// conditions adds what is wrong with a pod whose containers are all well.
func (c *podChain) conditions() {
	if ready := condition(c.Pod.Status, v1.PodReady); ready.Reason == "ReadinessGatesNotReady" {
		c.add(why.Step{Name: "readiness gates", State: why.Running}, &why.Problem{
			Summary: "a readiness gate is closed", Cause: ready.Message, Remedy: "look at the controller that sets that condition",
		})
	}
	if resize := condition(c.Pod.Status, v1.PodResizePending); resize.Reason != "" {
		c.add(why.Step{Name: "resize", State: why.Running, Note: resize.Reason}, &why.Problem{
			Summary: "the node has not granted its new size", Cause: resize.Message, Remedy: "ask for less, or free room on the node",
		})
	}
}
