package eviction

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A victim is a pod that has been evicted. All loops know of it, since one pod may be behind several pressures.
type victim struct {
	pod *v1.Pod
	// cause is the signal or the limit.
	cause string
	since time.Time
	grace time.Duration
	// over is set once it has been released, or has taken too long.
	over bool
}

// evict starts an eviction, or shortens the grace period of one under way.
func (e *Evictor) evict(ctx context.Context, pod *v1.Pod, cause string, order Order) {
	e.forgetReleased()
	e.mu.Lock()
	defer e.mu.Unlock()
	if earlier := e.victims[pod.UID]; earlier == nil {
		e.evictions.WithLabelValues(cause).Inc()
	} else if earlier.grace <= order.Grace {
		return
	}
	v := &victim{pod: pod, cause: cause, since: time.Now(), grace: order.Grace}
	e.victims[pod.UID] = v
	e.begun++
	e.running.Go(func() {
		waiting, cancel := context.WithTimeout(ctx, order.Grace+releaseTimeout)
		defer cancel()
		log := slog.With("pod", pod.Namespace+"/"+pod.Name)
		log.Warn("Evicting a pod", "why", order.Message)
		if err := e.node.Evict(waiting, pod.UID, order); err != nil && ctx.Err() == nil {
			log.Warn("An evicted pod has not released its resources", "err", err)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		v.over = true
		for _, w := range e.watches {
			w.wake.Send()
		}
	})
}

func (e *Evictor) forgetReleased() {
	active := e.node.Pods.Active()
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.DeleteFunc(e.victims, func(uid types.UID, v *victim) bool {
		return v.over && !slices.ContainsFunc(active, func(p *v1.Pod) bool { return p.UID == uid })
	})
}

// leaving begins a step of relief, and returns the victims that have not been released.
// It leaves out, for a hard threshold, those that have more time than it would give.
func (e *Evictor) leaving(w *watch, c crossing) (all []victim) {
	e.forgetReleased()
	e.mu.Lock()
	defer e.mu.Unlock()
	w.begun = e.begun
	for _, v := range e.victims {
		if !c.hard() || v.grace <= podGrace(c.threshold, v.pod, e.settings.MaxPodGracePeriod) {
			all = append(all, *v)
		}
	}
	return all
}

func (v victim) awaited() bool { return !v.over }

// overtaken reports whether another loop has evicted a pod during this step, which must then begin again.
func (e *Evictor) overtaken(w *watch) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if w.begun != e.begun {
		w.wake.Send()
	}
	return w.begun != e.begun
}

// unevicted returns the pods that may be evicted, and have not been.
func (e *Evictor) unevicted() []*v1.Pod {
	pods := evictable(e.node.Pods.Active())
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(pods, func(pod *v1.Pod) bool { return e.victims[pod.UID] != nil })
}
