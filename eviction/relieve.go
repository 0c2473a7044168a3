package eviction

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

const (
	// repeatAfter spaces the events, and the reclaims that achieve nothing, of lasting pressure.
	repeatAfter = 10 * time.Second
	// killTime is how long a pod is given to die before its memory is looked at.
	killTime = time.Second
	// settleTime is the wait for a runtime that deletes files in the background.
	settleTime = 2 * time.Second
)

// A victim is a pod whose release a watch waits for.
type victim struct {
	uid  types.UID
	hard bool
	// killed is when its grace period ends.
	killed   time.Time
	released chan struct{}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// awaited returns the victims that hold up the next eviction. A hard threshold
// does not wait for a pod that a soft one has given time.
func (w *watch) awaited(c crossing) []victim {
	w.victims = slices.DeleteFunc(w.victims, func(v victim) bool { return isClosed(v.released) })
	return slices.DeleteFunc(slices.Clone(w.victims), func(v victim) bool { return c.hard() && !v.hard })
}

func (e *Evictor) announce(w *watch, c crossing) {
	if time.Since(w.announced) >= repeatAfter {
		w.announced = time.Now()
		e.node.Warn("EvictionThresholdMet", fmt.Sprintf("Attempting to reclaim %s", c.signal.resource()))
	}
}

func (e *Evictor) relievePIDs(ctx context.Context, w *watch, c crossing) error {
	if len(w.awaited(c)) > 0 {
		return nil
	}
	e.announce(w, c)
	return e.evictNext(ctx, w, c)
}

// relieveMemory waits for earlier victims only while what they still hold would be
// enough. So a hung unmount delays nothing, and a hung runtime does not cost every pod.
func (e *Evictor) relieveMemory(ctx context.Context, w *watch, c crossing) error {
	if awaited := w.awaited(c); len(awaited) > 0 {
		if time.Since(awaited[len(awaited)-1].killed) < killTime {
			return nil
		}
		stats, err := e.podStats(ctx, slices.DeleteFunc(slices.Clone(e.node.Pods.Active()), func(pod *v1.Pod) bool {
			return !slices.ContainsFunc(awaited, func(v victim) bool { return v.uid == pod.UID })
		}))
		var held int64
		for _, s := range stats {
			held += workingSet(s.Memory)
		}
		if err != nil || held >= c.shortfall() {
			return err
		}
	}
	e.announce(w, c)
	return e.evictNext(ctx, w, c)
}

// relieveDisk evicts a pod only if removing what nobody uses is not enough.
func (e *Evictor) relieveDisk(ctx context.Context, w *watch, c crossing) error {
	if len(w.awaited(c)) > 0 || time.Since(w.reclaimed) < repeatAfter {
		return nil
	}
	e.announce(w, c)
	step := func(do func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, diskTimeout)
		defer cancel()
		return do(ctx)
	}
	faults := step(e.node.Pods.RemoveDead)
	if c.images {
		faults = errors.Join(faults, step(e.node.RemoveImages))
	}
	// Go on once the figure has stopped rising.
	for range releaseTimeout / settleTime {
		before := c.available
		if !sleep(ctx, settleTime, nil) {
			return nil
		}
		now, due, err := e.recheck(ctx, w, c)
		if !due {
			return errors.Join(faults, err)
		}
		if c = now; c.available <= before {
			break
		}
	}
	if pods := e.candidates(c); len(pods) > 0 {
		faults = errors.Join(faults, step(func(ctx context.Context) error { return e.node.Stats.MeasureDisk(ctx, pods) }))
	} else {
		w.reclaimed = time.Now()
	}
	return errors.Join(faults, e.evictNext(ctx, w, c))
}

// recheck reads the signal afresh, and reports whether the threshold is still due.
func (e *Evictor) recheck(ctx context.Context, w *watch, c crossing) (crossing, bool, error) {
	now, err := e.look(ctx, w)
	if i := slices.IndexFunc(now.met, func(m crossing) bool { return m.threshold == c.threshold }); i >= 0 {
		return now.met[i], now.met[i].due, nil
	}
	if err == nil {
		w.wake.Send() // The loop would set its pace by the look before.
	}
	return c, false, err
}

// candidates returns the pods that may be evicted. One that has been already counts
// only if this would hasten it. Until all pods are known, the right one may be missing.
func (e *Evictor) candidates(c crossing) []*v1.Pod {
	if !isClosed(e.node.Pods.Settled()) {
		return nil
	}
	pods := evictable(e.node.Pods.Active())
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(pods, func(pod *v1.Pod) bool {
		grace, leaving := e.leaving[pod.UID]
		return leaving && grace <= podGrace(c.threshold, pod, e.settings.MaxPodGracePeriod)
	})
}

// evictNext evicts the pod that ranks first, if a second reading agrees with the first.
func (e *Evictor) evictNext(ctx context.Context, w *watch, c crossing) error {
	pods := e.candidates(c)
	if len(pods) == 0 {
		return nil
	}
	stats, unmeasured := e.podStats(ctx, pods)
	if unmeasured != nil && len(stats) == 0 {
		return unmeasured
	}
	c, due, err := e.recheck(ctx, w, c)
	if due {
		e.evictFirst(ctx, w, c, pods, stats)
	}
	return errors.Join(unmeasured, err)
}

func (e *Evictor) evictFirst(ctx context.Context, w *watch, c crossing, pods []*v1.Pod, stats []statsapi.PodStats) {
	ranked := rank(c.signal, c.reading, pods, stats)
	pod := ranked[0].pod
	order := Order{Disruption: true, Grace: podGrace(c.threshold, pod, e.settings.MaxPodGracePeriod)}
	order.Message, order.Annotations = describe(c, ranked)
	v := victim{uid: pod.UID, hard: c.hard(), killed: time.Now().Add(order.Grace), released: make(chan struct{})}
	w.victims = append(w.victims, v)
	e.evict(ctx, pod, string(c.signal), order, func() {
		close(v.released)
		w.wake.Send()
	})
}
