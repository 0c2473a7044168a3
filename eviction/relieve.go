package eviction

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/wake"
)

const (
	// repeatAfter spaces the events, and the reclaims that achieve nothing, of lasting pressure.
	repeatAfter = 10 * time.Second
	// killTime is how long a pod is given to die before its memory is looked at.
	killTime = time.Second
	// settleTime is the wait for a runtime that deletes files in the background.
	settleTime = 2 * time.Second
	// layerLag bounds the wait for a runtime that measures writable layers on a clock of its own: 10 s in containerd.
	layerLag = 15 * time.Second
)

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (e *Evictor) announce(w *watch, c crossing) {
	if time.Since(w.announced) >= repeatAfter {
		w.announced = time.Now()
		e.node.Warn("EvictionThresholdMet", fmt.Sprintf("Attempting to reclaim %s", c.signal.resource()))
	}
}

func (e *Evictor) relievePIDs(ctx context.Context, w *watch, c crossing) error {
	if slices.ContainsFunc(e.leaving(w, c), victim.awaited) {
		return nil
	}
	e.announce(w, c)
	return e.evictNext(ctx, w, c)
}

// A truce is a wait for the memory that victims still hold.
type truce struct {
	// begun is the Evictor's count of evictions, and others what all but the victims used, when it began.
	begun  int
	others int64
}

// holds reports whether to go on waiting: while what is held would be enough, and the
// rest of the node has not grown by a quarter of the threshold.
func (t *truce) holds(begun int, c crossing, held int64) bool {
	others := c.capacity - c.available - held
	if t.begun != begun {
		*t = truce{begun, others}
	}
	return held >= c.shortfall() && others-t.others < c.level.of(c.capacity)/4
}

// relieveMemory waits for earlier victims only under a truce. So a hung unmount delays
// nothing, and one pod whose memory cannot be freed does not cost all the others.
func (e *Evictor) relieveMemory(ctx context.Context, w *watch, c crossing) error {
	if leaving := e.leaving(w, c); len(leaving) > 0 {
		var pods []*v1.Pod
		for _, v := range leaving {
			if Signal(v.cause).resource() == v1.ResourceMemory && time.Since(v.since) < v.grace+killTime {
				return nil
			}
			pods = append(pods, v.pod)
		}
		stats, err := e.measure(ctx, c.signal, c.reading, pods)
		if err != nil {
			return err
		}
		var held int64
		for _, s := range stats {
			held += workingSet(s.Memory)
		}
		// Read last, so that memory on its way from the one figure to the other is not missed.
		if now, due, err := e.recheck(ctx, w, c); !due || w.truce.holds(w.begun, now, held) {
			return err
		}
	}
	e.announce(w, c)
	return e.evictNext(ctx, w, c)
}

// relieveDisk evicts a pod only if removing what nobody uses is not enough.
func (e *Evictor) relieveDisk(ctx context.Context, w *watch, c crossing) error {
	if slices.ContainsFunc(e.leaving(w, c), victim.awaited) || time.Since(w.reclaimed) < repeatAfter {
		return nil
	}
	e.announce(w, c)
	step := func(limit time.Duration, do func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return do(ctx)
	}
	faults := step(releaseTimeout, e.node.Pods.RemoveDead)
	if c.images {
		faults = errors.Join(faults, step(diskTimeout, e.node.RemoveImages))
	}
	// Go on once the figure has stopped rising.
	for range releaseTimeout / settleTime {
		before := c.available
		if !wake.Sleep(ctx, settleTime, nil) {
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
		faults = errors.Join(faults, step(diskTimeout, func(ctx context.Context) error { return e.measureFiles(ctx, c, pods) }))
	} else {
		w.reclaimed = time.Now()
	}
	// Without the runtime no pod's files can go, so one pod after another would be evicted in vain.
	if err := step(statsTimeout, e.node.PingRuntime); err != nil {
		return errors.Join(faults, fmt.Errorf("no pod is evicted while the runtime does not answer: %w", err))
	}
	return errors.Join(faults, e.evictNext(ctx, w, c))
}

// measureFiles waits for figures from after the crossing. Older ones would clear the pod that caused it.
func (e *Evictor) measureFiles(ctx context.Context, c crossing, pods []*v1.Pod) error {
	stale := func(pod statsapi.PodStats) bool {
		return slices.ContainsFunc(pod.Containers, func(s statsapi.ContainerStats) bool {
			// A layer that has been measured at all has at least its folder's inode.
			return s.Name != "" && s.Rootfs != nil && (s.Rootfs.Time.Time.Before(c.since) || number(s.Rootfs.InodesUsed) == 0)
		})
	}
	for {
		if err := e.node.Stats.MeasureDisk(ctx, pods); err != nil || !c.layers || time.Since(c.since) > layerLag {
			return err
		}
		stats, err := e.measure(ctx, c.signal, c.reading, pods)
		index := byUID(stats)
		pods = slices.DeleteFunc(slices.Clone(pods), func(pod *v1.Pod) bool { return !stale(index[pod.UID]) })
		if len(pods) == 0 || !wake.Sleep(ctx, settleTime, nil) {
			return err
		}
	}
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
		v := e.victims[pod.UID]
		return v != nil && v.grace <= podGrace(c.threshold, pod, e.settings.MaxPodGracePeriod)
	})
}

// evictNext evicts the pod that ranks first, if a second reading agrees with the first.
func (e *Evictor) evictNext(ctx context.Context, w *watch, c crossing) error {
	pods := e.candidates(c)
	if len(pods) == 0 {
		return nil
	}
	stats, unmeasured := e.measure(ctx, c.signal, c.reading, pods)
	if unmeasured != nil && len(stats) == 0 {
		return unmeasured
	}
	c, due, err := e.recheck(ctx, w, c)
	if due && !e.overtaken(w) {
		ranked := rank(c.signal, c.reading, pods, stats)
		order := Order{Disruption: true, Grace: podGrace(c.threshold, ranked[0].pod, e.settings.MaxPodGracePeriod)}
		order.Message, order.Annotations = describe(c, ranked)
		e.evict(ctx, ranked[0].pod, string(c.signal), order)
	}
	return errors.Join(unmeasured, err)
}
