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

// stagingPath returns "" for a volume that is published without being staged.
func (p *PublishedVolume) stagingPath(d *driver) string {
	if r := p.request; r.PV != nil && d.stages() {
		return p.volumes.layout.stagingPath(r.podMount().globalMount(r.volumeID()))
	}
	return ""
}

// stage does what the pods of a volume share, unless it is known to be done. The caller has the turn.
func (p *PublishedVolume) stage(ctx context.Context, d *driver, label string) error {
	v, r := p.volumes, p.request
	s, path := r.podMount().globalMount(r.volumeID()), p.stagingPath(d)
	// A raw device has no other record, so it gets this one even if its driver does not stage.
	if path == "" && s.device == "" {
		return nil
	}
	for _, other := range v.tracker.allGlobalMounts() {
		if s.device != "" && other.device == s.device && other != s {
			return fmt.Errorf("its folders are taken by %s, an earlier volume of this name that is not yet released", other.uniqueName())
		}
	}
	state, recorded := v.tracker.globalMount(s)
	if recorded && state.context != label && !v.tracker.mayBePublished(r.podMount()) && !v.tracker.publishedForAnother(r.volumeID(), r.Pod.UID) {
		// The last pod's SELinux context lasts as long as the mount.
		if err := v.unstage(ctx, d, s); err != nil {
			return err
		}
		state, recorded = globalMountState{}, false
	}
	// Publishing from a stage that someone has unmounted would give the pod an empty folder.
	if state.staged && (!state.mounted || mayBeMounted(path)) {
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
		data = p.volData("")
	}
	if err := writeVolData(v.layout.globalDataDir(s), data); err != nil {
		return err
	}
	state = globalMountState{context: label, migrated: r.Migrated}
	v.tracker.setGlobalMount(s, state)
	if path != "" {
		if err = makeMountPoint(path); err == nil {
			err = callToCompletion(ctx, call{driver: d, migrated: r.Migrated}, spec.NodeClient.NodeStageVolume, request)
		}
	}
	if err == nil {
		state.staged, state.mounted = true, path != "" && mayBeMounted(path)
		v.tracker.setGlobalMount(s, state)
	} else if !recorded && isFinal(err) && v.removeGlobalDirs(ctx, s) == nil {
		// A final error speaks only for this call, so a stage that an earlier one may have made is kept.
		v.tracker.removeGlobalMount(s)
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
func (v *Volumes) unstage(ctx context.Context, d *driver, s globalMount) (err error) {
	state, _ := v.tracker.globalMount(s)
	defer func(began time.Time) { v.options.Observe(s.plugin(), "unmount_device", state.migrated, began, err) }(time.Now())
	if err := checkNoOtherMounts(v.layout.stagingPath(s)); err != nil {
		return err
	}
	state.staged = false
	v.tracker.setGlobalMount(s, state)
	if path := v.layout.stagingPath(s); d.stages() {
		request := &spec.NodeUnstageVolumeRequest{VolumeId: s.handle, StagingTargetPath: path}
		if err := callToCompletion(ctx, call{driver: d, migrated: state.migrated}, spec.NodeClient.NodeUnstageVolume, request); !isUnmounted(err, path) {
			return err
		}
	}
	if err := v.removeGlobalDirs(ctx, s); err != nil {
		return err
	}
	v.tracker.removeGlobalMount(s)
	return nil
}

// removeGlobalDirs removes a stage's folders, and its record last. It fails while anything is mounted there.
func (v *Volumes) removeGlobalDirs(ctx context.Context, s globalMount) error {
	if s.device == "" {
		return removeVolumeDir(ctx, v.layout.globalDataDir(s), v.layout.stagingPath(s))
	}
	// These must be empty first: a driver may keep in its staging folder what it needs to undo them.
	if err := errors.Join(disk.Remove(v.layout.devices("publish", s.device)), disk.Remove(v.layout.devices(s.device, "dev"))); err != nil {
		return err
	}
	// Some drivers leave the file at which they had bound the device.
	if err := safepath.RemoveAll(context.WithoutCancel(ctx), v.layout.stagingPath(s)); err != nil {
		return err
	}
	return safepath.RemoveAll(context.WithoutCancel(ctx), v.layout.devices(s.device))
}

// removeVolumeDir removes a folder with its record, but first its mount point, which must be
// empty: files there were written while the mount was missing, and are someone's data.
func removeVolumeDir(ctx context.Context, dir, mountPoint string) error {
	if err := disk.Remove(mountPoint); err != nil {
		return err
	}
	return safepath.RemoveAll(context.WithoutCancel(ctx), dir)
}

// unstageAllUnused unstages the volumes that no pod wants.
func (v *Volumes) unstageAllUnused(ctx context.Context) error {
	return inParallel(ctx, slices.DeleteFunc(v.tracker.allGlobalMounts(), v.tracker.hasPods), v.unstageIfUnused)
}

func (v *Volumes) unstageIfUnused(ctx context.Context, s globalMount) error {
	done, err := v.lockVolume(ctx, s.volumeID)
	if err != nil {
		return err
	}
	defer done()
	if _, recorded := v.tracker.globalMount(s); !recorded || v.tracker.hasPods(s) {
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
