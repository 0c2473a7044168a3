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
	// driverPatience is how long one Release waits for a driver to register.
	driverPatience = 30 * time.Second
	// unstagePatience is how long it waits for an unstage, which then goes on without it.
	unstagePatience = 5 * time.Second
)

// Release unpublishes a pod's volumes, side by side, and unstages those that no other
// pod wants. It needs nothing from the API, and must not overlap the pod's other calls.
func (v *Volumes) Release(ctx context.Context, pod types.UID) error {
	uses := v.ledger.find(func(u use, _ useState) bool { return u.pod == pod })
	for _, u := range v.layout.trails(pod) {
		if _, known := uses[u]; !known {
			uses[u] = useState{}
		}
	}
	return sideBySide(ctx, slices.Collect(maps.Keys(uses)), func(ctx context.Context, u use) error {
		if err := v.release(ctx, u, uses[u]); err != nil {
			return fmt.Errorf("release volume %q: %w", u.name, err)
		}
		return nil
	})
}

// sideBySide works on all items at once. It returns when ctx ends, since a call to a
// driver cannot be cancelled, and must not keep the agent from stopping.
func sideBySide[T any](ctx context.Context, items []T, work func(context.Context, T) error) (all error) {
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

func (v *Volumes) release(ctx context.Context, u use, state useState) error {
	if state.recorded {
		began := time.Now()
		err := v.unpublish(ctx, u, state)
		if v.options.Observe(state.plugin(), "volume_unmount", state.migrated, began, err); err != nil {
			return err
		}
	} else if mayBeMounted(v.layout.target(u)) {
		return fmt.Errorf("%s is mounted, but no %s that can be read says by which driver", v.layout.target(u), recordName)
	} else if err := v.removeTrail(ctx, u); err != nil {
		return err
	}
	v.ledger.dropUse(u)
	if s := u.stage(state.id); !v.ledger.wanted(s) {
		v.abandon(ctx, s)
	}
	return nil
}

// abandon unstages a volume that its last pod has left. The stage is not the pod's, so
// the pod need not outlast a failure or a hang. The volume stays in use meanwhile.
func (v *Volumes) abandon(ctx context.Context, s stage) {
	done := wake.New()
	go func() {
		defer done.Send()
		if err := v.unstageUnwanted(ctx, s); err != nil {
			slog.Warn("Cannot unstage a volume yet", "err", err)
			v.unswept.Send()
		}
	}()
	wake.Sleep(ctx, unstagePatience, done)
}

func (v *Volumes) unpublish(ctx context.Context, u use, state useState) error {
	d, err := v.awaitDriver(ctx, state.driver, driverPatience)
	if err != nil {
		return err
	}
	done, err := v.takeTurn(ctx, state.id)
	if err != nil {
		return err
	}
	defer done()
	if u.block {
		if err := disk.UnbindDevice(v.layout.deviceBind(u)); err != nil {
			return err
		}
	}
	request := &spec.NodeUnpublishVolumeRequest{VolumeId: state.handle, TargetPath: v.layout.target(u)}
	if err := change(ctx, call{driver: d, migrated: state.migrated}, spec.NodeClient.NodeUnpublishVolume, request); !isUndone(err, request.TargetPath) {
		return err
	}
	// The driver has finished with it, so a mount that it has overlooked would be there for good.
	if err := safepath.Unmount(request.TargetPath); err != nil {
		return err
	}
	return v.removeTrail(ctx, u)
}

// isUndone reports whether a call to unpublish or unstage has left nothing at path.
// A volume that its driver no longer has, and that is not mounted, would else be tried forever.
func isUndone(err error, path string) bool {
	return err == nil || codeOf(err) == codes.NotFound && !mayBeMounted(path)
}

// removeTrail removes a use's target, and then its record or link. It fails while anything is mounted there.
func (v *Volumes) removeTrail(ctx context.Context, u use) error {
	return removeFolder(ctx, v.layout.trail(u), v.layout.target(u))
}
