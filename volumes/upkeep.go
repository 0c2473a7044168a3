package volumes

import (
	"context"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/volumes/csi"
)

const (
	// resyncWait is how long Sync waits for a driver on behalf of a volume that is already in use.
	resyncWait = time.Second
	// resyncRetry is when Sync looks again at upkeep that it has not waited for.
	resyncRetry = 5 * time.Second
)

// resync tends a CSI or local volume that is in use. It runs beside the slot's work, so that
// a driver that hangs keeps no container from restarting and no token from being renewed.
type resync struct {
	// run does the work, and returns when it is next due.
	run func(context.Context) time.Time
	// published is set for a CSI volume.
	published *csi.PublishedVolume
	// grown is set for a local device, and reports whether it awaits an expansion.
	grown func() bool
	due   atomic.Pointer[time.Time]
	busy  chan struct{}
	// pod is as it was last tended, and is guarded by busy.
	pod *v1.Pod
}

// runIfDue tends the volume if that is due, or if the pod has been edited: that is how users ask for it.
func (u *resync) runIfDue(ctx, life context.Context, pod *v1.Pod) {
	select {
	case u.busy <- struct{}{}:
	default:
		return
	}
	edited := !maps.Equal(u.pod.Annotations, pod.Annotations) || !maps.Equal(u.pod.Labels, pod.Labels)
	if u.pod = pod; !edited && time.Now().Before(*u.due.Load()) {
		<-u.busy
		return
	}
	u.due.Store(new(time.Time))
	done := make(chan struct{})
	go func() {
		u.due.Store(new(u.run(life)))
		<-u.busy
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(resyncWait):
	case <-ctx.Done():
	}
}

// republish puts back a volume that was unmounted on the node.
func (u *resync) republish(ctx context.Context) (needsGroup bool, err error) {
	select {
	case u.busy <- struct{}{}:
		defer func() { <-u.busy }()
		return u.published.Publish(ctx)
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

// scheduleIfGrown makes the upkeep due, and says so, if its device has grown.
func (u *resync) scheduleIfGrown() (due bool) {
	select {
	case u.busy <- struct{}{}:
		if due = u.grown != nil && u.grown(); due {
			u.due.Store(new(time.Now()))
		}
		<-u.busy
	default:
	}
	return due
}

func (u *resync) next() time.Time {
	if due := *u.due.Load(); !due.IsZero() {
		return due
	}
	return time.Now().Add(resyncRetry)
}

// wait returns when no upkeep is under way.
func (u *resync) wait(ctx context.Context) error {
	select {
	case u.busy <- struct{}{}:
		<-u.busy
		return nil
	case <-ctx.Done():
		return fmt.Errorf("a call to its driver has not finished: %w", ctx.Err())
	}
}
