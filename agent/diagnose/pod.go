package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/agent/pod"
	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/diagnosis"
	"keelson/internal/podspec"
)

type podChain struct {
	chain
	pod.Diagnostics
	podOutput
}

// podOutput gives access to what a pod has printed.
type podOutput struct {
	// withheld is true if the pod's Secrets are not all known, so that its output cannot be redacted.
	withheld bool
	// lastLines returns the end of a log file. It is nil if no log is wanted.
	lastLines func(path string) []string
}

func explainPod(d pod.Diagnostics, printed podOutput, now time.Time) diagnosis.Report {
	c := &podChain{chain{diagnosis.Report{Kind: "Pod", Namespace: d.Pod.Namespace, Name: podName(d), Status: podStatus(d)}, now}, d, printed}
	if d.AwaitedSource != "" {
		c.awaitedSource()
		return c.Report
	}
	c.runtime()
	c.admission()
	c.attempts("", plan.SetCgroup, plan.Mount, plan.AllocateDevices, plan.RunSandbox)
	teardown := []plan.Kind{plan.StopSandbox, plan.RemoveSandbox, plan.Release, plan.Purge}
	if !c.Terminating && len(c.Runtime.Sandboxes) > 0 && !c.hasSandbox() {
		c.attempts("", plan.StopSandbox)
		teardown = teardown[1:]
		c.check("old sandbox", "", &diagnosis.Problem{Summary: "its sandbox has died; its containers must stop before it gets another", Remedy: sandboxRemedy})
	}
	for container, role := range podspec.Containers(d.Pod) {
		c.attempts(container.Name, plan.Pull, plan.Start, plan.Resize)
		c.container(container, role)
	}
	c.attempts("", plan.LeaveEndpoints)
	for container := range podspec.Containers(d.Pod) {
		c.attempts(container.Name, plan.PreStop, plan.Stop, plan.RemoveContainer)
	}
	c.attempts("", teardown...)
	if c.deleted() {
		c.deletion()
	} else {
		c.conditions()
	}
	return c.Report
}

// withNetworkCheck adds the outcome of CNI's CHECK. It comes last, since some plugins find fault with sound networks.
func withNetworkCheck(report diagnosis.Report, failure error) diagnosis.Report {
	c := chain{Report: report}
	if failure == nil {
		c.check("network check", "", nil)
	} else {
		c.check("network check", failure.Error(), &diagnosis.Problem{
			Summary: "its network is not as the CNI plugins made it", Cause: failure.Error(), Remedy: "delete the pod, so that its replacement gets a new network",
		})
	}
	return c.Report
}

// podName falls back on the UID, which is all that is known of a pod that left only files behind.
func podName(d pod.Diagnostics) string { return cmp.Or(d.Pod.Name, string(d.Pod.UID)) }

func podStatus(d pod.Diagnostics) string {
	status := d.Pod.Status
	switch {
	case d.AwaitedSource != "":
		return string(v1.PodUnknown)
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
	return ptr.Deref(podspec.Condition(status.Conditions, kind), v1.PodCondition{})
}

func (c *podChain) deleted() bool { return c.Status == "Terminating" }

func (c *podChain) hasSandbox() bool {
	return slices.ContainsFunc(c.Runtime.Sandboxes, func(s *cri.Sandbox) bool { return s.Ready })
}

func (c *podChain) awaitedSource() {
	problem := &diagnosis.Problem{
		Summary: fmt.Sprintf("Keelson has had no answer from %s since it started, and leaves the pod as it is", c.AwaitedSource),
		Remedy:  "run `keelson why node`",
	}
	if c.AwaitedSource == pod.SourceManifest {
		problem.Summary, problem.Remedy = "its manifest cannot be read, so it is left as it is", "mend the file; Keelson's log names it, and the fault"
	}
	c.check("admission", "", problem)
}

func (c *podChain) runtime() {
	r := c.RuntimeRead
	const remedy = "look at the container runtime and its log; all that follows may be out of date"
	if r.Error != "" {
		c.add(c.span("runtime", diagnosis.Failed, r.Start, r.End, r.Error), &diagnosis.Problem{Summary: "the container runtime cannot be read", Cause: r.Error, Remedy: remedy})
	} else if waited := c.now.Sub(r.Start); !r.Start.IsZero() && r.End.IsZero() && waited > routineDuration {
		c.add(c.span("runtime", diagnosis.Running, r.Start, r.End, ""), &diagnosis.Problem{Summary: "the container runtime has not answered for " + diagnosis.FormatDuration(waited), Remedy: remedy})
	}
}

// admission adds the pod's admission, rejection or eviction.
func (c *podChain) admission() {
	status := c.Pod.Status
	var failure *diagnosis.Problem
	if status.Phase == v1.PodFailed && status.Reason != "" && !c.deleted() {
		failure = &diagnosis.Problem{Summary: "the node ended it", Cause: status.Message, Remedy: podFailureRemedy(status.Reason, status.Message)}
	}
	switch {
	case failure != nil && len(status.ContainerStatuses) == 0:
		failure.Summary = "the node refused it"
		c.add(diagnosis.Step{Name: "admission", State: diagnosis.Failed, Note: status.Reason}, failure)
	case failure != nil:
		c.add(diagnosis.Step{Name: "eviction", State: diagnosis.Failed, Note: status.Reason}, failure)
	case !c.Admitted.IsZero():
		c.add(c.span("admission", diagnosis.Done, c.Seen, c.Admitted, ""), nil)
	case !c.Terminating && !c.deleted() && len(c.WaitsFor) == 0:
		c.add(c.span("admission", diagnosis.Running, c.Seen, time.Time{}, ""), &diagnosis.Problem{Summary: "the node has not admitted it yet", Remedy: "if this lasts, run `keelson why node`"})
	case !c.Terminating && !c.deleted():
		c.add(c.span("admission", diagnosis.Running, c.Seen, time.Time{}, ""), &diagnosis.Problem{
			Summary: "it waits for pods that are stopping to give back their room", Cause: strings.Join(c.WaitsFor, ", "),
			Remedy: "ask why those pods take long to stop",
		})
	}
}

// deletion adds what keeps a deleted pod in the API server once nothing of it is left on the node.
func (c *podChain) deletion() {
	switch finalizers := c.Pod.Finalizers; {
	case !c.Released || c.Gone:
	case c.Unpublished:
		c.add(diagnosis.Step{Name: "report", State: diagnosis.Running}, &diagnosis.Problem{
			Summary: "it has stopped, and the API server has not yet accepted that", Remedy: "run `keelson why node`, and look at the API server",
		})
	case len(finalizers) > 0:
		c.add(diagnosis.Step{Name: "finalizers", State: diagnosis.Running, Note: strings.Join(finalizers, ", ")}, &diagnosis.Problem{
			Summary: "it has stopped, and only its finalizers keep it", Cause: strings.Join(finalizers, ", "),
			Remedy: "look at the controller that owns each finalizer; remove one by hand only if its controller is gone",
		})
	}
}

// conditions adds the problems that only the pod's conditions show.
func (c *podChain) conditions() {
	if ready := condition(c.Pod.Status, v1.PodReady); ready.Reason == "ReadinessGatesNotReady" {
		c.add(diagnosis.Step{Name: "readiness gates", State: diagnosis.Running}, &diagnosis.Problem{
			Summary: "a readiness gate is closed", Cause: ready.Message, Remedy: "look at the controller that sets that condition",
		})
	}
	if resize := condition(c.Pod.Status, v1.PodResizePending); resize.Reason != "" {
		c.add(diagnosis.Step{Name: "resize", State: diagnosis.Running, Note: resize.Reason}, &diagnosis.Problem{
			Summary: "the node has not granted its new size", Cause: resize.Message, Remedy: "ask for less, or free room on the node",
		})
	}
	// A pod that is neither Ready nor Succeeded always gets a problem, even if no step has one.
	if c.Problem == nil && c.Status != "Ready" && c.Status != string(v1.PodSucceeded) {
		status := c.Pod.Status
		cause := cmp.Or(status.Message, condition(status, v1.PodReady).Message)
		c.check("status", cause, &diagnosis.Problem{Summary: "no step has failed or is under way", Cause: cause, Remedy: "ask again; if this lasts, read the pod's events"})
	}
}
