package eviction

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// A SignalStatus is the latest observation of one signal, with its thresholds.
type SignalStatus struct {
	Signal     Signal            `json:"signal"`
	Measured   time.Time         `json:"measured"`
	Available  int64             `json:"available"`
	Capacity   int64             `json:"capacity"`
	Thresholds []ThresholdStatus `json:"thresholds,omitempty"`
	// Next is the "namespace/name" of the pod that would be evicted first. Why gives the reason, or says why none is named.
	Next string `json:"next,omitempty"`
	Why  string `json:"why,omitempty"`
}

// A ThresholdStatus is one threshold and the signal's distance to it.
type ThresholdStatus struct {
	Level int64 `json:"level"`
	// Headroom is negative beyond the threshold.
	Headroom int64 `json:"headroom"`
	// GraceSeconds is zero for a hard threshold.
	GraceSeconds float64   `json:"graceSeconds,omitempty"`
	MetSince     time.Time `json:"metSince,omitzero"`
}

// Explain returns the status of each signal that has been observed. It measures no disk.
func (e *Evictor) Explain(ctx context.Context) []SignalStatus {
	var snapshots []snapshot
	e.mu.Lock()
	for _, m := range e.monitors {
		snapshots = append(snapshots, m.last)
	}
	e.mu.Unlock()
	pods := e.evictable(nil)
	// Without pod stats no next pod is named, and the rest is still valid.
	stats, _ := e.podStats(ctx, Memory, snapshots[0].observations[Memory], pods)
	var all []SignalStatus
	for _, last := range snapshots {
		for _, signal := range signals() {
			obs, read := last.observations[signal]
			if !read {
				continue
			}
			s := SignalStatus{Signal: signal, Measured: last.at, Available: obs.available, Capacity: obs.capacity}
			for _, t := range last.thresholds {
				if t.signal == signal {
					level := t.level.of(obs.capacity)
					met, _ := findMet(last.met, t)
					s.Thresholds = append(s.Thresholds, ThresholdStatus{Level: level, Headroom: obs.available - level, GraceSeconds: t.grace.Seconds(), MetSince: met.since})
				}
			}
			if len(s.Thresholds) > 0 {
				s.Next, s.Why = nextToEvict(signal, obs, pods, stats)
			}
			all = append(all, s)
		}
	}
	return all
}

// maxDiskStatsAge is how old a pod's disk usage may be for predicting the next eviction.
const maxDiskStatsAge = 2 * time.Minute

// nextToEvict names the pod that ranks first, unless the stats are missing or stale.
func nextToEvict(signal Signal, obs observation, pods []*v1.Pod, stats []statsapi.PodStats) (name, why string) {
	stale := func(pod statsapi.PodStats) bool {
		files := pod.EphemeralStorage
		return len(pod.Containers) > 0 && pod.Containers[0].Name != "" && (files == nil || files.UsedBytes == nil || time.Since(files.Time.Time) > maxDiskStatsAge)
	}
	switch resource := signal.resource(); {
	case len(pods) == 0:
		return "", "no pod can be evicted"
	case len(stats) == 0:
		return "", "the pods' usage cannot be read"
	case resource != v1.ResourceMemory && resource != pids && slices.ContainsFunc(stats, stale):
		return "", "the pods' files will be measured when one has to be chosen"
	}
	ranked := rank(signal, obs, pods, stats)
	return ranked[0].pod.Namespace + "/" + ranked[0].pod.Name, rankReason(signal, ranked)
}

// String formats the status on one line.
func (s SignalStatus) String() string {
	format := s.Signal.Format
	parts := []string{fmt.Sprintf("%s: %s of %s", s.Signal, format(s.Available), format(s.Capacity))}
	for _, m := range s.Thresholds {
		kind, state := "hard", format(m.Headroom)+" to spare"
		if m.GraceSeconds > 0 {
			kind = "soft"
		}
		if !m.MetSince.IsZero() {
			state = fmt.Sprintf("met for %s", s.Measured.Sub(m.MetSince).Round(time.Second))
		}
		parts = append(parts, fmt.Sprintf("%s threshold %s, %s", kind, format(m.Level), state))
	}
	if len(s.Thresholds) == 0 {
		parts = append(parts, "no threshold")
	}
	if s.Next != "" {
		parts = append(parts, fmt.Sprintf("next is %s, because %s", s.Next, s.Why))
	} else if s.Why != "" {
		parts = append(parts, s.Why)
	}
	return strings.Join(parts, "; ")
}
