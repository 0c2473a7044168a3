package pod

import (
	"encoding/json"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// told is what a worker has already said in events.
type told struct {
	ending, resizing, queued bool
	// backOff holds, by container name, the run whose back-off was announced.
	backOff map[string]string
}

func (w *worker) tell(pod *v1.Pod, container, reason, format string, args ...any) {
	w.Events.Eventf(podspec.Reference(pod, container), v1.EventTypeNormal, reason, format, args...)
}

func (w *worker) warn(pod *v1.Pod, container, reason, format string, args ...any) {
	w.Events.Eventf(podspec.Reference(pod, container), v1.EventTypeWarning, reason, format, args...)
}

// pronounce notes new orders to stop.
func (w *worker) pronounce(sentences map[string]plan.KillOrder) {
	s := &w.state
	for id, sentence := range sentences {
		if s.Local[id].KillOrder == nil {
			w.tell(s.Pod, findRun(s.Runtime, id).Name, "Killing", "%s", sentence.Cause)
		}
		w.note(id, func(n *plan.LocalState) { n.KillOrder = &sentence })
	}
}

// announce emits the events that follow from the state, and not from one action.
func (w *worker) announce() {
	s := &w.state
	for key, step := range s.Running {
		// A pull has events of its own, and a preStop hook may use all its time.
		if t := w.tasks[key]; !t.reported && !s.Now.Before(step.SlowAt()) && key.Kind != plan.Pull && key.Kind != plan.PreStop {
			t.reported = true
			w.warn(s.Pod, step.Container, "SlowStep", "Still waiting after %s to %s", s.Now.Sub(step.Since).Round(time.Second), step)
		}
	}
	if ending := s.Termination(); ending != nil {
		w.announceEnding(ending)
		return
	}
	if waited := s.Now.Sub(w.seen); !s.Admitted && !w.told.queued && waited >= plan.SlowThreshold {
		w.told.queued = true
		w.warn(s.Pod, "", "SlowStep", "Still waiting after %s for these pods to stop and give back their room: %s",
			waited.Round(time.Second), strings.Join(w.ledger.lingering(), ", "))
	}

	for c, role := range podspec.Containers(s.Pod) {
		run := s.Latest(c.Name)
		if _, waiting := s.BackingOff(c, run); waiting && s.ShouldRestart(run, role) && w.told.backOff[c.Name] != run.ID {
			if w.told.backOff == nil {
				w.told.backOff = map[string]string{}
			}
			w.told.backOff[c.Name] = run.ID
			w.warn(s.Pod, c.Name, "BackOff", "Back-off restarting failed container %s in pod %s_%s(%s)", c.Name, s.Pod.Name, s.Pod.Namespace, w.uid)
		}
	}
	resizing := s.Resizing()
	if w.told.resizing && !resizing {
		w.tell(s.Pod, "", "ResizeCompleted", "Pod resize completed: %s", sizes(s.Pod))
	}
	w.told.resizing = resizing
}

func (w *worker) announceEnding(ending *plan.Termination) {
	s := &w.state
	if w.told.ending || ending.Reason == "" || podspec.IsTerminal(s.Last.Phase) {
		return
	}
	w.told.ending = true
	w.log.Info("Ending a pod", "reason", ending.Reason, "message", ending.Message)
	if s.Eviction == nil {
		w.tell(s.Pod, "", ending.Reason, "%s", ending.Message)
	} else {
		w.Events.AnnotatedEventf(podspec.Reference(s.Pod, ""), s.Eviction.Annotations, v1.EventTypeWarning, ending.Reason, "%s", strings.TrimPrefix(ending.Message, rejectedPrefix))
	}
}

// sizes describes the resources of a pod's containers as JSON.
func sizes(pod *v1.Pod) []byte {
	type size struct {
		Name      string                  `json:"name"`
		Resources v1.ResourceRequirements `json:"resources"`
	}
	var all struct {
		Init []size `json:"initContainers,omitempty"`
		Apps []size `json:"containers"`
	}
	for _, c := range pod.Spec.InitContainers {
		all.Init = append(all.Init, size{c.Name, c.Resources})
	}
	for _, c := range pod.Spec.Containers {
		all.Apps = append(all.Apps, size{c.Name, c.Resources})
	}
	text, _ := json.Marshal(all) // names and quantities always encode
	return text
}
