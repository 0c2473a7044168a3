package pod

import (
	"log/slog"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/allocation"
	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// stateEvents records, once each, the events that follow from a pod's state and not from one action.
type stateEvents struct {
	recorder actions.Events
	log      *slog.Logger

	reportedTermination, reportedSlowAdmission bool
	// reportedBackOff holds, by container name, the ID of the instance whose back-off was reported.
	reportedBackOff map[string]string
}

func (e *stateEvents) slowActions(s *plan.State, attempts map[plan.Key]*attempt) {
	for key, running := range s.Running {
		// A pull has events of its own, and a preStop hook may use the whole grace period.
		if a := attempts[key]; !a.reportedSlow && !s.Now.Before(running.SlowAt()) && key.Kind != plan.Pull && key.Kind != plan.PreStop {
			a.reportedSlow = true
			e.recorder.Warning(s.Pod, running.Container, "SlowStep", "Still waiting after %s to %s", s.Now.Sub(running.Since).Round(time.Second), running)
		}
	}
}

func (e *stateEvents) slowAdmission(s *plan.State, firstSeen time.Time, allocator *allocation.Allocator) {
	if waited := s.Now.Sub(firstSeen); !s.Admitted && !e.reportedSlowAdmission && waited >= plan.SlowThreshold && s.Termination() == nil {
		e.reportedSlowAdmission = true
		e.recorder.Warning(s.Pod, "", "SlowStep", "Still waiting after %s for these pods to stop and give back their room: %s",
			waited.Round(time.Second), strings.Join(allocator.Terminating(), ", "))
	}
}

// transitions reports the pod's termination, and a container's back-off.
func (e *stateEvents) transitions(s *plan.State) {
	if t := s.Termination(); t != nil {
		e.terminating(s, t)
		return
	}
	for c, role := range podspec.Containers(s.Pod) {
		instance := s.Latest(c.Name)
		if _, waiting := s.BackingOff(c, instance); waiting && s.ShouldRestart(instance, role) && e.reportedBackOff[c.Name] != instance.ID {
			e.reportedBackOff[c.Name] = instance.ID
			e.recorder.Warning(s.Pod, c.Name, "BackOff", "Back-off restarting failed container %s in pod %s_%s(%s)", c.Name, s.Pod.Name, s.Pod.Namespace, s.Pod.UID)
		}
	}
}

func (e *stateEvents) terminating(s *plan.State, t *plan.Termination) {
	if e.reportedTermination || t.Reason == "" || podspec.IsTerminal(s.Last.Phase) {
		return
	}
	e.reportedTermination = true
	e.log.Info("Ending a pod", "reason", t.Reason, "message", t.Message)
	if s.Eviction == nil {
		e.recorder.Normal(s.Pod, "", t.Reason, "%s", t.Message)
	} else {
		message := strings.TrimPrefix(t.Message, allocation.RejectedPrefix)
		e.recorder.AnnotatedEventf(podspec.Reference(s.Pod, ""), s.Eviction.Annotations, v1.EventTypeWarning, t.Reason, "%s", message)
	}
}
