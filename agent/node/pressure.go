package node

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/config"
)

// headroom is what is left of one resource. A capacity of zero means that it has
// no limit, as with inodes on btrfs, or was not measured.
type headroom struct{ available, capacity int64 }

// crossed returns the pressure conditions that have a signal below its hard threshold.
func (s settings) crossed(signals map[string]headroom) map[v1.NodeConditionType]bool {
	pressure := map[v1.NodeConditionType]bool{}
	for signal, left := range signals {
		threshold, set := s.thresholds[signal]
		if !set || left.capacity == 0 || left.available >= threshold.Of(left.capacity) {
			continue
		}
		switch signal {
		case config.MemoryAvailable:
			pressure[v1.NodeMemoryPressure] = true
		case config.PIDAvailable:
			pressure[v1.NodePIDPressure] = true
		default:
			pressure[v1.NodeDiskPressure] = true
		}
	}
	return pressure
}

// sustain adds to the conditions crossed now those crossed within the transition
// period, so that none flaps around its threshold. It keeps last up to date.
func sustain(crossed map[v1.NodeConditionType]bool, last map[v1.NodeConditionType]time.Time, period time.Duration, now time.Time) map[v1.NodeConditionType]bool {
	for condition := range crossed {
		last[condition] = now
	}
	pressure := map[v1.NodeConditionType]bool{}
	for condition, at := range last {
		pressure[condition] = crossed[condition] || now.Sub(at) < period
	}
	return pressure
}
