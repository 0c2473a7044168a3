package eviction

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/podspec"
)

// An evictedPod is an eviction that has started. All monitors share these, since one pod may cause several
// kinds of pressure.
type evictedPod struct {
	pod *v1.Pod
	// cause is the signal or the limit.
	cause string
	since time.Time
	grace time.Duration
	// done is set once the pod has released its resources, or releaseTimeout has passed.
	done bool
}

// evict starts an eviction, or shortens the grace period of one in progress.
func (e *Evictor) evict(ctx context.Context, pod *v1.Pod, cause string, request Request) {
	e.forgetReleased()
	e.mu.Lock()
	defer e.mu.Unlock()
	if earlier := e.evicted[pod.UID]; earlier == nil {
		e.evictions.WithLabelValues(cause).Inc()
	} else if earlier.grace <= request.Grace {
		return
	}
	p := &evictedPod{pod: pod, cause: cause, since: time.Now(), grace: request.Grace}
	e.evicted[pod.UID] = p
	e.evictionCount++
	e.running.Go(func() {
		waiting, cancel := context.WithTimeout(ctx, request.Grace+releaseTimeout)
		defer cancel()
		log := slog.With("pod", pod.Namespace+"/"+pod.Name)
		log.Warn("Evicting a pod", "why", request.Message)
		if err := e.node.Evict(waiting, pod.UID, request); err != nil && ctx.Err() == nil {
			log.Warn("An evicted pod has not released its resources", "err", err)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		p.done = true
		for _, m := range e.monitors {
			m.wake.Send()
		}
	})
}

func (e *Evictor) forgetReleased() {
	active := e.node.Pods.Active()
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.DeleteFunc(e.evicted, func(uid types.UID, p *evictedPod) bool {
		return p.done && !slices.ContainsFunc(active, func(pod *v1.Pod) bool { return pod.UID == uid })
	})
}

// unreleased begins a reclaim step, and returns the evicted pods that are still active. For a hard threshold
// it leaves out those with a longer grace period than that threshold gives.
func (e *Evictor) unreleased(m *monitor, t metThreshold) (all []evictedPod) {
	e.forgetReleased()
	e.mu.Lock()
	defer e.mu.Unlock()
	m.evictionCount = e.evictionCount
	for _, p := range e.evicted {
		if !t.hard() || p.grace <= gracePeriod(t.threshold, p.pod, e.settings.MaxPodGracePeriod) {
			all = append(all, *p)
		}
	}
	return all
}

func (p evictedPod) pending() bool { return !p.done }

// evictedMeanwhile reports whether another loop has evicted a pod during this reclaim step. If so, it wakes
// the monitor to begin again.
func (e *Evictor) evictedMeanwhile(m *monitor) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if m.evictionCount != e.evictionCount {
		m.wake.Send()
	}
	return m.evictionCount != e.evictionCount
}

// evictable returns the active pods that are neither critical nor in a terminal phase. One that is already
// evicted is included only if t, which may be nil, would shorten its grace period.
func (e *Evictor) evictable(t *threshold) []*v1.Pod {
	pods := slices.Clone(e.node.Pods.Active())
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(pods, func(pod *v1.Pod) bool {
		if p := e.evicted[pod.UID]; p != nil && (t == nil || p.grace <= gracePeriod(*t, pod, e.settings.MaxPodGracePeriod)) {
			return true
		}
		return podspec.IsCritical(pod) || podspec.IsTerminal(pod.Status.Phase)
	})
}
