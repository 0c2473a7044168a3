package pod

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
	"keelson/internal/steps"
)

// A Tracer takes the record of a pod's start.
type Tracer interface {
	Trace(pod *v1.Pod, start steps.Step)
}

// traceStart passes the steps of a pod's start to the tracer, once the pod is Ready or has terminated. A start
// that began under an earlier agent is only partly recorded, and is left out.
func (w *worker) traceStart() {
	s := &w.state
	ready := slices.ContainsFunc(s.Last.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodReady && c.Status == v1.ConditionTrue })
	if w.deps.Tracer == nil || w.traced || !ready && !podspec.IsTerminal(s.Last.Phase) {
		return
	}
	w.traced = true
	start := steps.Step{Kind: "pod start", Start: w.firstSeen, End: s.Now, Parts: []steps.Step{{Kind: "admission", Start: w.firstSeen, End: w.admittedAt}}}
	if s.Last.Phase == v1.PodFailed {
		start.Error = "the pod failed before it was ready. " + s.Last.Message
	}
	for _, a := range w.dispatcher.history {
		start.Parts = append(start.Parts, a.recorder.Step())
	}
	for c, role := range podspec.Containers(s.Pod) {
		switch instance := s.Latest(c.Name); {
		case role == podspec.Init && instance.Exited() && !instance.StartedAt.IsZero():
			start.Parts = append(start.Parts, steps.Step{Kind: "run", Subject: c.Name, Start: instance.StartedAt, End: instance.FinishedAt})
		case instance.Running() && (c.StartupProbe != nil || c.ReadinessProbe != nil):
			start.Parts = append(start.Parts, steps.Step{Kind: "probes", Subject: c.Name, Start: instance.StartedAt, End: s.Local[instance.ID].ReadyAt})
		}
	}
	w.deps.Tracer.Trace(s.Pod, start)
}
