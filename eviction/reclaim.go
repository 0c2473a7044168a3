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
	// repeatInterval is the time between events, and between disk reclaims with no pod to evict, while pressure lasts.
	repeatInterval = 10 * time.Second
	// killDelay is how long after its grace period an evicted pod's memory is measured.
	killDelay = time.Second
	// diskRecheckInterval is the wait for a runtime that deletes files in the background.
	diskRecheckInterval = 2 * time.Second
	// layerStatsTimeout bounds the wait for a runtime that measures writable layers periodically: every 10 s in containerd.
	layerStatsTimeout = 15 * time.Second
)

func (e *Evictor) recordThresholdMet(m *monitor, t metThreshold) {
	if time.Since(m.lastEvent) >= repeatInterval {
		m.lastEvent = time.Now()
		e.node.Warn("EvictionThresholdMet", fmt.Sprintf("Attempting to reclaim %s", t.signal.resource()))
	}
}

func (e *Evictor) reclaimPIDs(ctx context.Context, m *monitor, t metThreshold) error {
	if slices.ContainsFunc(e.unreleased(m, t), evictedPod.pending) {
		return nil
	}
	e.recordThresholdMet(m, t)
	return e.evictNext(ctx, m, t)
}

// A releaseWait tracks a wait for evicted pods to release their memory.
type releaseWait struct {
	// These are Evictor.evictionCount, and the memory used by all but the evicted pods, when the wait began.
	evictionCount int
	others        int64
}

// shouldWait reports whether the memory that evicted pods hold would reach the target, and the rest of the
// node's usage has grown by less than a quarter of the threshold.
func (w *releaseWait) shouldWait(evictionCount int, t metThreshold, held int64) bool {
	others := t.capacity - t.available - held
	if w.evictionCount != evictionCount {
		*w = releaseWait{evictionCount, others}
	}
	return t.available+held >= t.target(t.observation) && others-w.others < t.level.of(t.capacity)/4
}

// reclaimMemory delays the next eviction for earlier ones only while shouldWait is true. So a hung unmount
// delays nothing, and one pod whose memory cannot be freed does not get all the others evicted.
func (e *Evictor) reclaimMemory(ctx context.Context, m *monitor, t metThreshold) error {
	if unreleased := e.unreleased(m, t); len(unreleased) > 0 {
		var pods []*v1.Pod
		for _, p := range unreleased {
			if Signal(p.cause).resource() == v1.ResourceMemory && time.Since(p.since) < p.grace+killDelay {
				return nil
			}
			pods = append(pods, p.pod)
		}
		stats, err := e.podStats(ctx, t.signal, t.observation, pods)
		if err != nil {
			return err
		}
		var held int64
		for _, s := range stats {
			held += workingSet(s.Memory)
		}
		// The node is read after the pods, so that memory that is freed in between is seen as available.
		if current, due, err := e.recheck(ctx, m, t); !due || m.releaseWait.shouldWait(m.evictionCount, current, held) {
			return err
		}
	}
	e.recordThresholdMet(m, t)
	return e.evictNext(ctx, m, t)
}

// reclaimDisk evicts a pod only if removing dead containers and unused images is not enough.
func (e *Evictor) reclaimDisk(ctx context.Context, m *monitor, t metThreshold) error {
	if slices.ContainsFunc(e.unreleased(m, t), evictedPod.pending) || time.Since(m.lastFutileReclaim) < repeatInterval {
		return nil
	}
	e.recordThresholdMet(m, t)
	withTimeout := func(limit time.Duration, do func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return do(ctx)
	}
	errs := withTimeout(releaseTimeout, e.node.Pods.RemoveTerminatedContainers)
	if t.images {
		errs = errors.Join(errs, withTimeout(diskTimeout, e.node.RemoveImages))
	}
	// Wait until the available space has stopped rising.
	for range releaseTimeout / diskRecheckInterval {
		before := t.available
		if !wake.Sleep(ctx, diskRecheckInterval, nil) {
			return nil
		}
		current, due, err := e.recheck(ctx, m, t)
		if !due {
			return errors.Join(errs, err)
		}
		if t = current; t.available <= before {
			break
		}
	}
	if pods := e.candidates(t); len(pods) > 0 {
		errs = errors.Join(errs, withTimeout(diskTimeout, func(ctx context.Context) error { return e.refreshDiskStats(ctx, t, pods) }))
	} else {
		m.lastFutileReclaim = time.Now()
	}
	// Without the runtime no pod's files can be removed, so one pod after another would be evicted in vain.
	if err := withTimeout(statsTimeout, e.node.PingRuntime); err != nil {
		return errors.Join(errs, fmt.Errorf("no pod is evicted while the runtime does not answer: %w", err))
	}
	return errors.Join(errs, e.evictNext(ctx, m, t))
}

// refreshDiskStats waits for disk usage that was measured after the threshold was met. Older values would miss
// the writes that caused it.
func (e *Evictor) refreshDiskStats(ctx context.Context, t metThreshold, pods []*v1.Pod) error {
	stale := func(pod statsapi.PodStats) bool {
		return slices.ContainsFunc(pod.Containers, func(s statsapi.ContainerStats) bool {
			// A layer that has been measured has at least its directory's inode.
			return s.Name != "" && s.Rootfs != nil && (s.Rootfs.Time.Time.Before(t.since) || int64Value(s.Rootfs.InodesUsed) == 0)
		})
	}
	for {
		if err := e.node.Stats.MeasureDisk(ctx, pods); err != nil || !t.layers || time.Since(t.since) > layerStatsTimeout {
			return err
		}
		stats, err := e.podStats(ctx, t.signal, t.observation, pods)
		index := byUID(stats)
		pods = slices.DeleteFunc(slices.Clone(pods), func(pod *v1.Pod) bool { return !stale(index[pod.UID]) })
		if len(pods) == 0 || !wake.Sleep(ctx, diskRecheckInterval, nil) {
			return err
		}
	}
}

// recheck reads the signal afresh, and reports whether the threshold is still due.
func (e *Evictor) recheck(ctx context.Context, m *monitor, t metThreshold) (metThreshold, bool, error) {
	current, err := e.observe(ctx, m)
	if met, still := findMet(current.met, t.threshold); still {
		return met, met.due, nil
	}
	if err == nil {
		m.wake.Send() // The loop would otherwise compute its interval from the previous snapshot.
	}
	return t, false, err
}

// candidates returns the pods that t may evict. There are none until all pods are known, since the right one
// may be missing.
func (e *Evictor) candidates(t metThreshold) []*v1.Pod {
	select {
	case <-e.node.Pods.Synced():
		return e.evictable(&t.threshold)
	default:
		return nil
	}
}

// evictNext evicts the pod that ranks first, if a second observation still meets the threshold.
func (e *Evictor) evictNext(ctx context.Context, m *monitor, t metThreshold) error {
	pods := e.candidates(t)
	if len(pods) == 0 {
		return nil
	}
	stats, statsErr := e.podStats(ctx, t.signal, t.observation, pods)
	if statsErr != nil && len(stats) == 0 {
		return statsErr
	}
	t, due, err := e.recheck(ctx, m, t)
	if due && !e.evictedMeanwhile(m) {
		ranked := rank(t.signal, t.observation, pods, stats)
		request := Request{Disruption: true, Grace: gracePeriod(t.threshold, ranked[0].pod, e.settings.MaxPodGracePeriod)}
		request.Message, request.Annotations = evictionMessage(t, ranked)
		e.evict(ctx, ranked[0].pod, string(t.signal), request)
	}
	return errors.Join(statsErr, err)
}
