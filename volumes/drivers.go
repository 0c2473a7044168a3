package volumes

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/volumes/csi"
)

const (
	// upkeepWait is how long Sync waits for a driver on behalf of a volume that is already in use.
	upkeepWait = time.Second
	// upkeepRetry is when Sync looks again at upkeep that it has not waited for.
	upkeepRetry = 5 * time.Second
)

// WithCSI turns CSI volumes on, before the first Sync or Release. The caller runs the
// result, and passes it the drivers' registrations.
func (v *Volumes) WithCSI(options csi.Options) *csi.Volumes {
	options.RootDir, options.Observe = string(v.layout), v.observe
	v.csi = csi.New(options)
	return v.csi
}

func (v *Volumes) setUpCSI(ctx context.Context, r request, asked csi.Request) (*prepared, error) {
	if v.csi == nil {
		return nil, errors.New("csi volumes need an API server, and this node has none")
	}
	asked.Pod, asked.Volume = r.pod, r.volume
	if asked.PV == nil && r.asDevice {
		return nil, errors.New("an inline csi volume cannot be specified in volumeDevices")
	}
	r.slot.label(asked.Plugin(), asked.Migrated)
	published, err := v.csi.Publish(ctx, asked)
	if err == nil && published.NeedsGroup {
		err = v.applyFSGroupByPolicy(ctx, r.pod, published.Path)
	}
	if err != nil {
		return nil, err
	}
	u := &upkeep{published: published, busy: make(chan struct{}, 1), pod: r.pod}
	u.due.Store(new(published.Due()))
	return &prepared{
		name: published.Name, path: published.Path, device: r.asDevice, readOnly: asked.ReadOnly, relabel: published.Relabel, upkeep: u,
		measure: shareMeasure(published.Path, func() (statsapi.FsStats, error) { return published.Measure(r.slot.life) }),
	}, nil
}

// upkeep tends a CSI volume that is in use. It runs beside the slot's work, so that
// a driver that hangs keeps no container from restarting and no token from being renewed.
type upkeep struct {
	published *csi.Publication
	due       atomic.Pointer[time.Time]
	busy      chan struct{}
	// pod is as it was last tended, and is guarded by busy.
	pod *v1.Pod
}

// keep tends the volume if that is due, or if the pod has been edited: that is how users ask for it.
func (u *upkeep) keep(ctx, life context.Context, pod *v1.Pod) {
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
		u.due.Store(new(u.published.Tend(life)))
		<-u.busy
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(upkeepWait):
	case <-ctx.Done():
	}
}

func (u *upkeep) next() time.Time {
	if due := *u.due.Load(); !due.IsZero() {
		return due
	}
	return time.Now().Add(upkeepRetry)
}

// wait returns when no upkeep is under way.
func (u *upkeep) wait(ctx context.Context) error {
	select {
	case u.busy <- struct{}{}:
		<-u.busy
		return nil
	case <-ctx.Done():
		return fmt.Errorf("a call to its driver has not finished: %w", ctx.Err())
	}
}
