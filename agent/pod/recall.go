package pod

import (
	"encoding/json"
	"maps"
	"os"
	"time"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
	"keelson/internal/textfile"
)

const (
	// stopsFile, in a pod's folder, holds what nothing else can tell the next agent: that a container
	// is being stopped, and by when. It is not synced, since no container outlives a power cut.
	stopsFile    = "keelson_stops"
	maxStopsSize = 1 << 20
	// signalTime is how long a call to stop must have lasted for its signal to count as sent.
	signalTime = time.Second
)

// A stopRecord is one container's entry in stopsFile.
type stopRecord struct {
	Cause   string        `json:"cause"`
	Grace   time.Duration `json:"grace"`
	Replace bool          `json:"replace,omitempty"`
	Serving bool          `json:"serving,omitempty"`
	Kill    bool          `json:"kill,omitempty"`
	// Deadline, in Unix nanoseconds, is set once the container has had its signal.
	Deadline int64 `json:"deadline,omitempty"`
}

// recallOnce takes up the back-offs, hooks and grace periods of the agent before.
func (w *worker) recallOnce() {
	s := &w.state
	if w.stops != nil {
		return
	}
	w.stops = map[string]stopRecord{}
	if len(s.Runtime.Containers) == 0 {
		return
	}
	for c := range podspec.Containers(s.Pod) {
		if delay := s.RecoverBackOff(c.Name); delay > 0 {
			s.BackOffs[c.Name] = delay
		}
	}
	w.recallHooks()
	// Without the file a grace period starts anew.
	var saved map[string]stopRecord
	if data, err := textfile.Read(w.podPath(stopsFile), maxStopsSize); err != nil || json.Unmarshal(data, &saved) != nil {
		return
	}
	for id, stop := range saved {
		if findRun(s.Runtime, id) == nil {
			continue
		}
		w.stops[id] = stop
		sentence := plan.KillOrder{Cause: stop.Cause, Grace: stop.Grace, Deadline: s.Now.Add(stop.Grace), ForceRestart: stop.Replace, KeepReady: stop.Serving, Kill: stop.Kill}
		if stop.Kill {
			sentence.Deadline = s.Now
		}
		signalled := stop.Deadline != 0
		if deadline := time.Unix(0, stop.Deadline); signalled && deadline.Before(sentence.Deadline) {
			sentence.Deadline = deadline
		}
		w.note(id, func(n *plan.LocalState) { n.KillOrder, n.Signalled, n.PreStopDone = &sentence, signalled, signalled })
	}
}

// recordStops brings stopsFile up to date, and returns when it may next have to.
func (w *worker) recordStops() (next time.Time) {
	s := &w.state
	stops := map[string]stopRecord{}
	for id, note := range s.Local {
		sentence := note.KillOrder
		if sentence == nil {
			continue
		}
		if step, stopping := s.Running[plan.Key{Kind: plan.Stop, Subject: id}]; stopping && !note.Signalled {
			at := step.Since.Add(signalTime)
			next = firstAfter(s.Now, []time.Time{next, at})
			note.Signalled = !at.After(s.Now)
			s.Local[id] = note
		}
		stop := stopRecord{Cause: sentence.Cause, Grace: sentence.Grace, Replace: sentence.ForceRestart, Serving: sentence.KeepReady, Kill: sentence.Kill}
		if note.Signalled {
			stop.Deadline = sentence.Deadline.UnixNano()
		}
		run := findRun(s.Runtime, id)
		outdated := run != nil && s.RestartRequested(run)
		// Until the signal, the next agent would find any other cause again by itself.
		if _, recorded := w.stops[id]; recorded || note.Signalled || note.FailedProbe != "" || note.PostStartError != "" || outdated {
			stops[id] = stop
		}
	}
	if maps.Equal(stops, w.stops) || s.Stopped() {
		return next
	}
	w.stops = stops
	data, _ := json.Marshal(stops) // strings and numbers always encode
	if err := os.WriteFile(w.podPath(stopsFile), data, 0o600); err != nil {
		w.log.Debug("Cannot record which containers are being stopped", "err", err)
	}
	return next
}
