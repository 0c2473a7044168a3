package pod

import (
	"cmp"
	"encoding/json"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/internal/podspec"
)

// A resizeReporter records the events and the metrics of one pod's resizes, by comparing each sync with the last.
type resizeReporter struct {
	events  actions.Events
	metrics *resizeMetrics

	last         status.Resize
	pendingSince time.Time
	// actuating is the pod whose size is being applied, or nil. problem is the last error in doing so.
	actuating      *v1.Pod
	actuatingSince time.Time
	problem        string
}

// report follows the computation of the status.
func (r *resizeReporter) report(s *plan.State, resize status.Resize) {
	if !s.Admitted {
		return
	}
	if r.last.Desired == nil {
		r.metrics.admitted(s.Pod)
		r.last.Desired = resize.Desired
	}
	terminating := s.Termination() != nil
	if terminating {
		resize.Reason = ""
	}
	r.reportRequest(s, resize, terminating)
	r.reportActuation(s, resize.AllocatedGeneration, terminating)
	r.last = resize
}

func (r *resizeReporter) reportRequest(s *plan.State, resize status.Resize, terminating bool) {
	requested := !plan.SamePodSize(r.last.Desired, resize.Desired)
	if requested {
		r.metrics.requested(r.last.Desired, resize.Desired)
	}
	changed := resize.Reason != r.last.Reason
	if resize.Reason != "" && (changed || requested) {
		r.events.Warning(s.Pod, "", "Resize"+resize.Reason, "Pod resize %s: %s", resize.Reason, resizeSummary(resize.Desired, resize.Desired.Generation, resize.Message))
		if resize.Reason == v1.PodReasonInfeasible {
			r.metrics.infeasible.WithLabelValues(resize.Obstacle).Inc()
		}
	}
	if !changed {
		return
	}
	r.metrics.movePending(s.Pod, r.last.Reason, resize.Reason)
	if r.last.Reason == v1.PodReasonDeferred && resize.Reason == "" {
		resolution := "reverted"
		if terminating {
			resolution = "terminated"
		} else if resize.GrantedAfter != "" {
			resolution = "accepted"
			r.metrics.deferredAccepted.WithLabelValues(resize.GrantedAfter).Inc()
		}
		r.metrics.deferredDuration.WithLabelValues(resolution, priorityBucket(s.Pod)).Observe(s.Now.Sub(r.pendingSince).Seconds())
	}
	r.pendingSince = s.Now
}

func (r *resizeReporter) reportActuation(s *plan.State, generation int64, terminating bool) {
	progress := podspec.Condition(s.Last.Conditions, v1.PodResizeInProgress)
	timeOutcome := func(success string) {
		r.metrics.duration.WithLabelValues(success).Observe(float64(s.Now.Sub(r.actuatingSince).Milliseconds()))
	}
	if progress == nil || terminating {
		if r.actuating == nil {
			return
		}
		r.actuating = nil
		r.metrics.inProgress.Dec()
		if !terminating {
			timeOutcome("true")
			r.events.Normal(s.Pod, "", "ResizeCompleted", "Pod resize completed: %s", resizeSummary(s.Pod, generation, ""))
		}
		return
	}

	if r.actuating == nil {
		r.metrics.inProgress.Inc()
	}
	if r.actuating == nil || !plan.SamePodSize(r.actuating, s.Pod) {
		r.actuating, r.actuatingSince, r.problem = s.Pod, s.Now, ""
		r.events.Normal(s.Pod, "", "ResizeStarted", "Pod resize started: %s", resizeSummary(s.Pod, generation, ""))
	}
	if progress.Message != "" && progress.Message != r.problem {
		if r.problem == "" {
			timeOutcome("false")
		}
		r.events.Warning(s.Pod, "", "ResizeError", "Pod resize error: %s", resizeSummary(s.Pod, generation, progress.Message))
	}
	r.problem = cmp.Or(progress.Message, r.problem)
}

// resizeSummary returns the JSON in the message of a resize event.
func resizeSummary(pod *v1.Pod, generation int64, problem string) []byte {
	type size struct {
		Name      string                  `json:"name"`
		Resources v1.ResourceRequirements `json:"resources"`
	}
	sizes := func(containers []v1.Container) (all []size) {
		for i := range containers {
			all = append(all, size{containers[i].Name, containers[i].Resources})
		}
		return all
	}
	text, _ := json.Marshal(struct { // names and quantities always encode
		PodLevel   *v1.ResourceRequirements `json:"resources,omitempty"`
		Init       []size                   `json:"initContainers,omitempty"`
		Apps       []size                   `json:"containers"`
		Generation int64                    `json:"generation"`
		Error      string                   `json:"error,omitempty"`
	}{pod.Spec.Resources, sizes(pod.Spec.InitContainers), sizes(pod.Spec.Containers), generation, problem})
	return text
}
