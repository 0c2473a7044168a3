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

// traceStart hands over a pod's start once it is Ready or has ended. One that had begun
// before this run of the agent is only partly on record, and is left out.
func (w *worker) traceStart() {
	s := &w.state
	ready := slices.ContainsFunc(s.Last.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodReady && c.Status == v1.ConditionTrue })
	if w.Tracer == nil || w.traced || !ready && !podspec.IsTerminal(s.Last.Phase) {
		return
	}
	w.traced = true
	start := steps.Step{Kind: "pod start", Start: w.seen, End: s.Now, Parts: []steps.Step{{Kind: "admission", Start: w.seen, End: w.admittedAt}}}
	if s.Last.Phase == v1.PodFailed {
		start.Error = "the pod failed before it was ready. " + s.Last.Message
	}
	for _, t := range w.history {
		start.Parts = append(start.Parts, t.record.Step())
	}
	for c, role := range podspec.Containers(s.Pod) {
		switch run := s.Latest(c.Name); {
		case role == podspec.Init && run.Exited() && !run.StartedAt.IsZero():
			start.Parts = append(start.Parts, steps.Step{Kind: "run", Subject: c.Name, Start: run.StartedAt, End: run.FinishedAt})
		case run.Running() && (c.StartupProbe != nil || c.ReadinessProbe != nil):
			start.Parts = append(start.Parts, steps.Step{Kind: "probes", Subject: c.Name, Start: run.StartedAt, End: s.Local[run.ID].ReadyAt})
		}
	}
	w.Tracer.Trace(s.Pod, start)
}
