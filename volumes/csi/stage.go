package csi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"

	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

// staging returns "" for a volume that is published without being staged.
func (p *Publication) staging(d *driver) string {
	if r := p.request; r.PV != nil && d.stages() {
		return p.volumes.layout.staging(r.use().stage(r.id()))
	}
	return ""
}

// stage does what the pods of a volume share, unless it is known to be done. The caller has the turn.
func (p *Publication) stage(ctx context.Context, d *driver, label string) error {
	v, r := p.volumes, p.request
	s, path := r.use().stage(r.id()), p.staging(d)
	// A raw device has no other record, so it gets this one even if its driver does not stage.
	if path == "" && s.device == "" {
		return nil
	}
	for _, other := range v.ledger.allStages() {
		if s.device != "" && other.device == s.device && other != s {
			return fmt.Errorf("its folders are taken by %s, an earlier volume of this name that is not yet released", other.uniqueName())
		}
	}
	state, recorded := v.ledger.stage(s)
	if recorded && state.context != label && !v.ledger.recorded(r.use()) && !v.ledger.publishedForAnother(r.id(), r.Pod.UID) {
		// The last pod's SELinux context lasts as long as the mount.
		if err := v.unstage(ctx, d, s); err != nil {
			return err
		}
		state, recorded = stageState{}, false
	}
	// Publishing from a stage that someone has unmounted would give the pod an empty folder.
	if state.certain && (!state.mounted || mayBeMounted(path)) {
		return nil
	}
	request := &spec.NodeStageVolumeRequest{
		VolumeId: s.handle, PublishContext: p.publishContext, StagingTargetPath: path,
		VolumeCapability: r.capability(d, label), VolumeContext: r.source().VolumeAttributes,
	}
	var err error
	if path != "" {
		if request.Secrets, err = v.secrets(ctx, r.source().NodeStageSecretRef); err != nil {
			return err
		}
	}
	data := volumeData{Driver: s.driver, Handle: s.handle, Context: label}
	if s.device != "" {
		data = p.describe("")
	}
	if err := writeRecord(v.layout.stageRecord(s), data); err != nil {
		return err
	}
	state = stageState{context: label, migrated: r.Migrated}
	v.ledger.setStage(s, state)
	if path != "" {
		if err = makeMountPoint(path); err == nil {
			err = change(ctx, call{driver: d, migrated: r.Migrated}, spec.NodeClient.NodeStageVolume, request)
		}
	}
	if err == nil {
		state.certain, state.mounted = true, path != "" && mayBeMounted(path)
		v.ledger.setStage(s, state)
	} else if !recorded && isFinal(err) && v.removeStage(ctx, s) == nil {
		// A final error speaks only for this call, so a stage that an earlier one may have made is kept.
		v.ledger.dropStage(s)
	}
	return err
}

// makeMountPoint does not look at a mount that is there already, which may be dead: its driver can repair it.
func makeMountPoint(path string) error {
	if mayBeMounted(path) {
		return nil
	}
	return os.MkdirAll(path, disk.Private)
}

// mayBeMounted takes a path that cannot be examined for a broken mount.
func mayBeMounted(path string) bool {
	mounted, err := safepath.IsMountPoint(path)
	return mounted || err != nil
}

// unstage undoes stage. The caller has the turn.
func (v *Volumes) unstage(ctx context.Context, d *driver, s stage) (err error) {
	state, _ := v.ledger.stage(s)
	defer func(began time.Time) { v.options.Observe(s.plugin(), "unmount_device", state.migrated, began, err) }(time.Now())
	if err := checkUnshared(v.layout.staging(s)); err != nil {
		return err
	}
	state.certain = false
	v.ledger.setStage(s, state)
	if path := v.layout.staging(s); d.stages() {
		request := &spec.NodeUnstageVolumeRequest{VolumeId: s.handle, StagingTargetPath: path}
		if err := change(ctx, call{driver: d, migrated: state.migrated}, spec.NodeClient.NodeUnstageVolume, request); !isUndone(err, path) {
			return err
		}
	}
	if err := v.removeStage(ctx, s); err != nil {
		return err
	}
	v.ledger.dropStage(s)
	return nil
}

// removeStage removes a stage's folders, and its record last. It fails while anything is mounted there.
func (v *Volumes) removeStage(ctx context.Context, s stage) error {
	if s.device == "" {
		return removeFolder(ctx, v.layout.stageRecord(s), v.layout.staging(s))
	}
	// These must be empty first: a driver may keep in its staging folder what it needs to undo them.
	if err := errors.Join(disk.Remove(v.layout.devices("publish", s.device)), disk.Remove(v.layout.devices(s.device, "dev"))); err != nil {
		return err
	}
	// Some drivers leave the file at which they had bound the device.
	if err := safepath.RemoveAll(context.WithoutCancel(ctx), v.layout.staging(s)); err != nil {
		return err
	}
	return safepath.RemoveAll(context.WithoutCancel(ctx), v.layout.devices(s.device))
}

// removeFolder removes a folder with its record, but first its mount point, which must be
// empty: files there were written while the mount was missing, and are someone's data.
func removeFolder(ctx context.Context, dir, mountPoint string) error {
	if err := disk.Remove(mountPoint); err != nil {
		return err
	}
	return safepath.RemoveAll(context.WithoutCancel(ctx), dir)
}

// sweep unstages the volumes that no pod wants.
func (v *Volumes) sweep(ctx context.Context) error {
	return sideBySide(ctx, slices.DeleteFunc(v.ledger.allStages(), v.ledger.wanted), v.unstageUnwanted)
}

func (v *Volumes) unstageUnwanted(ctx context.Context, s stage) error {
	done, err := v.takeTurn(ctx, s.id)
	if err != nil {
		return err
	}
	defer done()
	if _, recorded := v.ledger.stage(s); !recorded || v.ledger.wanted(s) {
		return nil
	}
	d, err := v.awaitDriver(ctx, s.driver, 0)
	if err == nil {
		err = v.unstage(ctx, d, s)
	}
	if err != nil {
		return fmt.Errorf("unstage %s: %w", s.uniqueName(), err)
	}
	return nil
}
