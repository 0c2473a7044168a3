package pod

import (
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"time"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/poddir"
	"keelson/internal/textfile"
)

const (
	stopsFile    = "keelson_stops"
	maxStopsSize = 1 << 20
	// signalTime is how long StopContainer must have been running for its signal to count as sent.
	signalTime = time.Second
)

// A stopCheckpoint keeps a pod's KillOrders in stopsFile, so that a restart of the agent does not
// restart a grace period. The file is not synced, since no container outlives a power cut.
type stopCheckpoint struct {
	dir poddir.Dir
	log *slog.Logger
	// saved is the file's content, by instance ID.
	saved map[string]stopRecord
}

// A stopRecord is the stored form of a KillOrder.
type stopRecord struct {
	Cause        string        `json:"cause"`
	Grace        time.Duration `json:"grace"`
	ForceRestart bool          `json:"replace,omitempty"`
	KeepReady    bool          `json:"serving,omitempty"`
	Kill         bool          `json:"kill,omitempty"`
	// Deadline, in Unix nanoseconds, is set once the instance has been signalled.
	Deadline int64 `json:"deadline,omitempty"`
}

// load restores the orders for the instances that still exist. Without the file, grace periods start anew.
func (c *stopCheckpoint) load(s *plan.State) {
	var stops map[string]stopRecord
	if data, err := textfile.Read(c.dir.Path(stopsFile), maxStopsSize); err != nil || json.Unmarshal(data, &stops) != nil {
		return
	}
	maps.DeleteFunc(stops, func(id string, _ stopRecord) bool { return plan.Instance(s.Runtime, id) == nil })
	c.saved = stops
	for id, stop := range stops {
		order := plan.KillOrder{
			Cause: stop.Cause, Grace: stop.Grace, Deadline: s.Now.Add(stop.Grace),
			ForceRestart: stop.ForceRestart, KeepReady: stop.KeepReady, Kill: stop.Kill,
		}
		if stop.Kill {
			order.Deadline = s.Now
		}
		signalled := stop.Deadline != 0
		if deadline := time.Unix(0, stop.Deadline); signalled && deadline.Before(order.Deadline) {
			order.Deadline = deadline
		}
		s.EditLocal(id, func(l *plan.LocalState) { l.KillOrder, l.Signalled, l.PreStopDone = &order, signalled, signalled })
	}
}

// save brings the file up to date, and returns when it must be called again, or zero.
func (c *stopCheckpoint) save(s *plan.State) (next time.Time) {
	stops := map[string]stopRecord{}
	for id, local := range s.Local {
		order := local.KillOrder
		if order == nil {
			continue
		}
		if running, stopping := s.Running[plan.Key{Kind: plan.Stop, Subject: id}]; stopping && !local.Signalled {
			at := running.Since.Add(signalTime)
			next = firstAfter(s.Now, []time.Time{next, at})
			local.Signalled = !at.After(s.Now)
			s.Local[id] = local
		}
		stop := stopRecord{Cause: order.Cause, Grace: order.Grace, ForceRestart: order.ForceRestart, KeepReady: order.KeepReady, Kill: order.Kill}
		if local.Signalled {
			stop.Deadline = order.Deadline.UnixNano()
		}
		instance := plan.Instance(s.Runtime, id)
		requested := instance != nil && s.RestartRequested(instance)
		// Before the signal, only a cause that a restarted agent would not find again needs saving.
		if _, saved := c.saved[id]; saved || local.Signalled || local.FailedProbe != "" || local.PostStartError != "" || requested {
			stops[id] = stop
		}
	}
	if maps.Equal(stops, c.saved) || s.Stopped() {
		return next
	}
	c.saved = stops
	data, _ := json.Marshal(stops) // strings and numbers always encode
	if err := os.WriteFile(c.dir.Path(stopsFile), data, 0o600); err != nil {
		c.log.Debug("Cannot record which containers are being stopped", "err", err)
	}
	return next
}
