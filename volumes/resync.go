package volumes

import (
	"context"
	"maps"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/wake"
	"keelson/volumes/csi"
)

const (
	// resyncWait is how long Sync waits for a resync to finish.
	resyncWait = time.Second
	// resyncRetry is when Sync is called again if a resync is still running.
	resyncRetry = 5 * time.Second
)

// A resync is the periodic work on a mounted CSI or local volume: republishing and expansion. It is not serialized
// with the volume's other operations, so that a driver that hangs blocks no container restart and no token refresh.
type resync struct {
	// run does the work, and returns when it is next due.
	run func(context.Context) time.Time
	// published is set for a CSI volume.
	published *csi.PublishedVolume
	// grown is set for a local block device, and reports whether its size has changed.
	grown func() bool
	due   atomic.Pointer[time.Time]
	busy  *semaphore.Weighted
	// pod is the pod at the last call of runIfDue. It is guarded by busy.
	pod *v1.Pod
}

// runIfDue starts the resync if it is due, or if the pod's labels or annotations have changed,
// which is how users request one. ctx bounds the wait, and podCtx the resync itself.
func (r *resync) runIfDue(ctx, podCtx context.Context, pod *v1.Pod) {
	if !r.busy.TryAcquire(1) {
		return
	}
	edited := !maps.Equal(r.pod.Annotations, pod.Annotations) || !maps.Equal(r.pod.Labels, pod.Labels)
	if r.pod = pod; !edited && time.Now().Before(*r.due.Load()) {
		r.busy.Release(1)
		return
	}
	r.due.Store(new(time.Time))
	done := wake.New()
	go func() {
		r.due.Store(new(r.run(podCtx)))
		r.busy.Release(1)
		done.Send()
	}()
	wake.Sleep(ctx, resyncWait, done)
}

// republish mounts a CSI volume again after it was unmounted on the node.
func (r *resync) republish(ctx context.Context) (needsFSGroup bool, err error) {
	if err := r.busy.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer r.busy.Release(1)
	return r.published.Publish(ctx)
}

// scheduleIfGrown makes the resync due now if the device has grown, and reports whether it did.
func (r *resync) scheduleIfGrown() (due bool) {
	if r.grown != nil && r.busy.TryAcquire(1) {
		defer r.busy.Release(1)
		if due = r.grown(); due {
			r.due.Store(new(time.Now()))
		}
	}
	return due
}

func (r *resync) next() time.Time {
	if due := *r.due.Load(); !due.IsZero() {
		return due
	}
	return time.Now().Add(resyncRetry)
}
