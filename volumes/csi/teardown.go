package csi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/safepath"
	"keelson/internal/wake"
	"keelson/volumes/internal/disk"
)

const (
	// driverWait is how long one TearDown waits for a driver to register.
	driverWait = 30 * time.Second
	// unstageWait is how long TearDown waits for an unstage, which then continues in the background.
	unstageWait = 5 * time.Second
)

// TearDown concurrently unpublishes a pod's volumes, and unstages those that no other pod uses. It
// needs nothing from the API, and must not overlap other calls for the pod.
func (v *Volumes) TearDown(ctx context.Context, pod types.UID) error {
	states := v.tracker.find(func(m podMount, _ podMountState) bool { return m.pod == pod })
	all := sets.KeySet(states).Insert(v.layout.podMounts(pod)...)
	return inParallel(ctx, all.UnsortedList(), func(ctx context.Context, m podMount) error {
		if err := v.tearDown(ctx, m, states[m]); err != nil {
			return fmt.Errorf("release volume %q: %w", m.name, err)
		}
		return nil
	})
}

// inParallel runs work on all items concurrently. It returns when ctx ends, because a call to a
// driver is not cancelled and must not keep the agent from stopping.
func inParallel[T any](ctx context.Context, items []T, work func(context.Context, T) error) (all error) {
	outcomes := make(chan error, len(items))
	for _, item := range items {
		go func() { outcomes <- work(ctx, item) }()
	}
	for range items {
		select {
		case err := <-outcomes:
			all = errors.Join(all, err)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return all
}

func (v *Volumes) tearDown(ctx context.Context, m podMount, state podMountState) error {
	if state.mayBePublished {
		began := time.Now()
		err := v.unpublish(ctx, m, state)
		if v.options.Observe(state.plugin(), "volume_unmount", state.migrated, began, err); err != nil {
			return err
		}
	} else if disk.MayBeMounted(v.layout.targetPath(m)) {
		return fmt.Errorf("%s is mounted, but no %s that can be read says by which driver", v.layout.targetPath(m), volDataFile)
	} else if err := v.removePodPath(ctx, m); err != nil {
		return err
	}
	v.tracker.removePodMount(m)
	if g := m.globalMount(state.volumeID); !v.tracker.hasPods(g) {
		v.unstageInBackground(ctx, g)
	}
	return nil
}

// unstageInBackground unstages a volume after its last pod is torn down. A failure or a hang does not delay
// the pod's deletion by more than unstageWait. The volume stays in volumesInUse until it is unstaged.
func (v *Volumes) unstageInBackground(ctx context.Context, g globalMount) {
	done := wake.New()
	go func() {
		defer done.Send()
		if err := v.unstageIfUnused(ctx, g); err != nil {
			slog.Warn("Cannot unstage a volume yet", "err", err)
			v.unstageNeeded.Send()
		}
	}()
	wake.Sleep(ctx, unstageWait, done)
}

func (v *Volumes) unpublish(ctx context.Context, m podMount, state podMountState) error {
	d, err := v.awaitDriver(ctx, state.driver, driverWait)
	if err != nil {
		return err
	}
	unlock, err := v.lockVolume(ctx, state.volumeID)
	if err != nil {
		return err
	}
	defer unlock()
	if m.block {
		if err := disk.UnbindDevice(v.layout.deviceBind(m)); err != nil {
			return err
		}
	}
	request := &spec.NodeUnpublishVolumeRequest{VolumeId: state.handle, TargetPath: v.layout.targetPath(m)}
	if err := callToCompletion(ctx, call{driver: d, migrated: state.migrated}, spec.NodeClient.NodeUnpublishVolume, request); !isUnmounted(err, request.TargetPath) {
		return err
	}
	// The driver will not be called again for this path, so unmount anything that it has left.
	if err := safepath.Unmount(request.TargetPath); err != nil {
		return err
	}
	return v.removePodPath(ctx, m)
}

// isUnmounted reports whether an unpublish or unstage call has left nothing mounted at path. It
// accepts NotFound, or a volume that its driver no longer has would be retried for ever.
func isUnmounted(err error, path string) bool {
	return err == nil || codeOf(err) == codes.NotFound && !disk.MayBeMounted(path)
}

// removePodPath removes the target path, and then the volume's entry in the pod's directory. It
// fails while anything is mounted there.
func (v *Volumes) removePodPath(ctx context.Context, m podMount) error {
	return removeVolumeDir(ctx, v.layout.podPath(m), v.layout.targetPath(m))
}
