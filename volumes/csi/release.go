package csi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
	"keelson/internal/wake"
	"keelson/volumes/internal/disk"
)

const (
	// driverWait is how long one Release waits for a driver to register.
	driverWait = 30 * time.Second
	// unstageWait is how long it waits for an unstage, which then goes on without it.
	unstageWait = 5 * time.Second
)

// TearDown unpublishes a pod's volumes, side by side, and unstages those that no other
// pod wants. It needs nothing from the API, and must not overlap the pod's other calls.
func (v *Volumes) TearDown(ctx context.Context, pod types.UID) error {
	uses := v.tracker.find(func(u podMount, _ podMountState) bool { return u.pod == pod })
	for _, u := range v.layout.podMounts(pod) {
		if _, known := uses[u]; !known {
			uses[u] = podMountState{}
		}
	}
	return inParallel(ctx, slices.Collect(maps.Keys(uses)), func(ctx context.Context, u podMount) error {
		if err := v.tearDown(ctx, u, uses[u]); err != nil {
			return fmt.Errorf("release volume %q: %w", u.name, err)
		}
		return nil
	})
}

// inParallel works on all items at once. It returns when ctx ends, since a call to a
// driver cannot be cancelled, and must not keep the agent from stopping.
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

func (v *Volumes) tearDown(ctx context.Context, u podMount, state podMountState) error {
	if state.mayBePublished {
		began := time.Now()
		err := v.unpublish(ctx, u, state)
		if v.options.Observe(state.plugin(), "volume_unmount", state.migrated, began, err); err != nil {
			return err
		}
	} else if mayBeMounted(v.layout.targetPath(u)) {
		return fmt.Errorf("%s is mounted, but no %s that can be read says by which driver", v.layout.targetPath(u), volDataFile)
	} else if err := v.removePodPath(ctx, u); err != nil {
		return err
	}
	v.tracker.removePodMount(u)
	if s := u.globalMount(state.volumeID); !v.tracker.hasPods(s) {
		v.unstageInBackground(ctx, s)
	}
	return nil
}

// unstageInBackground unstages a volume that its last pod has left. The stage is not the pod's, so
// the pod need not outlast a failure or a hang. The volume stays in use meanwhile.
func (v *Volumes) unstageInBackground(ctx context.Context, s globalMount) {
	done := wake.New()
	go func() {
		defer done.Send()
		if err := v.unstageIfUnused(ctx, s); err != nil {
			slog.Warn("Cannot unstage a volume yet", "err", err)
			v.unstageNeeded.Send()
		}
	}()
	wake.Sleep(ctx, unstageWait, done)
}

func (v *Volumes) unpublish(ctx context.Context, u podMount, state podMountState) error {
	d, err := v.awaitDriver(ctx, state.driver, driverWait)
	if err != nil {
		return err
	}
	done, err := v.lockVolume(ctx, state.volumeID)
	if err != nil {
		return err
	}
	defer done()
	if u.block {
		if err := disk.UnbindDevice(v.layout.deviceBind(u)); err != nil {
			return err
		}
	}
	request := &spec.NodeUnpublishVolumeRequest{VolumeId: state.handle, TargetPath: v.layout.targetPath(u)}
	if err := callToCompletion(ctx, call{driver: d, migrated: state.migrated}, spec.NodeClient.NodeUnpublishVolume, request); !isUnmounted(err, request.TargetPath) {
		return err
	}
	// The driver has finished with it, so a mount that it has overlooked would be there for good.
	if err := safepath.Unmount(request.TargetPath); err != nil {
		return err
	}
	return v.removePodPath(ctx, u)
}

// isUnmounted reports whether a call to unpublish or unstage has left nothing at path.
// A volume that its driver no longer has, and that is not mounted, would else be tried forever.
func isUnmounted(err error, path string) bool {
	return err == nil || codeOf(err) == codes.NotFound && !mayBeMounted(path)
}

// removePodPath removes a use's target, and then its record or link. It fails while anything is mounted there.
func (v *Volumes) removePodPath(ctx context.Context, u podMount) error {
	return removeVolumeDir(ctx, v.layout.podPath(u), v.layout.targetPath(u))
}
