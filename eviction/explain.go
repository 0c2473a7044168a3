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

// A Standing is how one signal stood when it was last read.
type Standing struct {
	Signal     Signal    `json:"signal"`
	Measured   time.Time `json:"measured"`
	Available  int64     `json:"available"`
	Capacity   int64     `json:"capacity"`
	Thresholds []Margin  `json:"thresholds,omitempty"`
	// Next is the "namespace/name" of the pod that would be evicted first. Why gives the reason, or says why none is named.
	Next string `json:"next,omitempty"`
	Why  string `json:"why,omitempty"`
}

// A Margin is the distance to one threshold.
type Margin struct {
	Level int64 `json:"level"`
	// Headroom is negative beyond the threshold.
	Headroom int64 `json:"headroom"`
	// GraceSeconds is zero for a hard threshold.
	GraceSeconds float64   `json:"graceSeconds,omitempty"`
	MetSince     time.Time `json:"metSince,omitzero"`
}

// Explain returns the standing of each signal that has been read. It measures no disk.
func (e *Evictor) Explain(ctx context.Context) []Standing {
	var looks []look
	e.mu.Lock()
	for _, w := range e.watches {
		looks = append(looks, w.last)
	}
	e.mu.Unlock()
	pods := e.unevicted()
	// Without pods' figures nobody is named, and the rest still holds.
	stats, _ := e.measure(ctx, Memory, looks[0].readings[Memory], pods)
	var all []Standing
	for _, last := range looks {
		for _, signal := range signals() {
			r, read := last.readings[signal]
			if !read {
				continue
			}
			s := Standing{Signal: signal, Measured: last.at, Available: r.available, Capacity: r.capacity, Thresholds: last.margins(signal)}
			if len(s.Thresholds) > 0 {
				s.Next, s.Why = next(signal, r, pods, stats)
			}
			all = append(all, s)
		}
	}
	return all
}

// figuresLast is how old the figures of a pod's files may be for a forecast.
const figuresLast = 2 * time.Minute

// next names a pod only if the figures bear that out.
func next(signal Signal, r reading, pods []*v1.Pod, stats []statsapi.PodStats) (name, why string) {
	unmeasured := func(pod statsapi.PodStats) bool {
		files := pod.EphemeralStorage
		return len(pod.Containers) > 0 && pod.Containers[0].Name != "" && (files == nil || files.UsedBytes == nil || time.Since(files.Time.Time) > figuresLast)
	}
	switch resource := signal.resource(); {
	case len(pods) == 0:
		return "", "no pod can be evicted"
	case len(stats) == 0:
		return "", "the pods' usage cannot be read"
	case resource != v1.ResourceMemory && resource != pids && slices.ContainsFunc(stats, unmeasured):
		return "", "the pods' files will be measured when one has to be chosen"
	}
	ranked := rank(signal, r, pods, stats)
	return ranked[0].pod.Namespace + "/" + ranked[0].pod.Name, choice(signal, ranked)
}

func (l look) margins(signal Signal) (all []Margin) {
	r := l.readings[signal]
	for _, t := range l.thresholds {
		if t.signal != signal {
			continue
		}
		m := Margin{Level: t.level.of(r.capacity), GraceSeconds: t.grace.Seconds()}
		m.Headroom = r.available - m.Level
		if i := slices.IndexFunc(l.met, func(c crossing) bool { return c.threshold == t }); i >= 0 {
			m.MetSince = l.met[i].since
		}
		all = append(all, m)
	}
	return all
}

// String writes the standing on one line.
func (s Standing) String() string {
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
