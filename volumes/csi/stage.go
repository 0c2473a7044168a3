package csi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"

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

// stage calls NodeStageVolume, unless the volume is known to be staged. The caller holds the volume's lock.
func (p *PublishedVolume) stage(ctx context.Context, d *driver, label string) error {
	v, r := p.volumes, p.request
	g, path := r.podMount().globalMount(r.volumeID()), p.stagingPath(d)
	// A raw block volume has no per-pod vol_data.json, so it needs the global one even if its driver does not stage.
	if path == "" && g.device == "" {
		return nil
	}
	for _, other := range v.tracker.allGlobalMounts() {
		if g.device != "" && other.device == g.device && other != g {
			return fmt.Errorf("its folders are taken by %s, an earlier volume of this name that is not yet released", other.uniqueName())
		}
	}
	state, recorded := v.tracker.globalMount(g)
	if recorded && state.context != label && !v.tracker.mayBePublished(r.podMount()) && !v.tracker.publishedForAnother(r.volumeID(), r.Pod.UID) {
		// The global mount has the previous pod's SELinux context, which only a new mount can change.
		if err := v.unstage(ctx, d, g); err != nil {
			return err
		}
		state, recorded = globalMountState{}, false
	}
	// Stage again if the staging path was unmounted on the node, or the pod would get an empty directory.
	if state.staged && (!state.mounted || disk.MayBeMounted(path)) {
		return nil
	}
	request := &spec.NodeStageVolumeRequest{
		VolumeId: g.handle, PublishContext: p.publishContext, StagingTargetPath: path,
		VolumeCapability: r.capability(d, label), VolumeContext: r.source().VolumeAttributes,
	}
	var err error
	if path != "" {
		if request.Secrets, err = v.secrets(ctx, r.source().NodeStageSecretRef); err != nil {
			return err
		}
	}
	data := volumeData{Driver: g.driver, Handle: g.handle, Context: label}
	if g.device != "" {
		data = p.volData("")
	}
	if err := writeVolData(v.layout.globalDataDir(g), data); err != nil {
		return err
	}
	state = globalMountState{context: label, migrated: r.Migrated}
	v.tracker.setGlobalMount(g, state)
	if path != "" {
		if !disk.MayBeMounted(path) { // a broken mount is left for the driver to repair
			err = os.MkdirAll(path, disk.Private)
		}
		if err == nil {
			err = callToCompletion(ctx, call{driver: d, migrated: r.Migrated}, spec.NodeClient.NodeStageVolume, request)
		}
	}
	if err == nil {
		state.staged, state.mounted = true, path != "" && disk.MayBeMounted(path)
		v.tracker.setGlobalMount(g, state)
	} else if !recorded && isFinal(err) && v.removeGlobalDirs(ctx, g) == nil {
		// A final error rules out only this call. An earlier one may have staged the volume, so its state is kept.
		v.tracker.removeGlobalMount(g)
	}
	return err
}

// unstage undoes stage. The caller holds the volume's lock.
func (v *Volumes) unstage(ctx context.Context, d *driver, g globalMount) (err error) {
	state, _ := v.tracker.globalMount(g)
	defer func(began time.Time) { v.options.Observe(g.plugin(), "unmount_device", state.migrated, began, err) }(time.Now())
	if err := checkNoOtherMounts(v.layout.stagingPath(g)); err != nil {
		return err
	}
	state.staged = false
	v.tracker.setGlobalMount(g, state)
	if path := v.layout.stagingPath(g); d.stages() {
		request := &spec.NodeUnstageVolumeRequest{VolumeId: g.handle, StagingTargetPath: path}
		if err := callToCompletion(ctx, call{driver: d, migrated: state.migrated}, spec.NodeClient.NodeUnstageVolume, request); !isUnmounted(err, path) {
			return err
		}
	}
	if err := v.removeGlobalDirs(ctx, g); err != nil {
		return err
	}
	v.tracker.removeGlobalMount(g)
	return nil
}

// removeGlobalDirs removes a global mount's directories, and its vol_data.json last. It fails
// while anything is mounted there.
func (v *Volumes) removeGlobalDirs(ctx context.Context, g globalMount) error {
	if g.device == "" {
		return removeVolumeDir(ctx, v.layout.globalDataDir(g), v.layout.stagingPath(g))
	}
	// These must be empty first: the driver may keep what it needs to unpublish in its staging directory.
	if err := errors.Join(disk.Remove(v.layout.devices("publish", g.device)), disk.Remove(v.layout.devices(g.device, "dev"))); err != nil {
		return err
	}
	// Some drivers leave the file at which they had bound the device.
	if err := safepath.RemoveAll(context.WithoutCancel(ctx), v.layout.stagingPath(g)); err != nil {
		return err
	}
	return safepath.RemoveAll(context.WithoutCancel(ctx), v.layout.devices(g.device))
}

// removeVolumeDir removes a mount point, and then the directory with its vol_data.json. The mount
// point must be empty: files there were written while the mount was missing, and may be a user's data.
func removeVolumeDir(ctx context.Context, dir, mountPoint string) error {
	if err := disk.Remove(mountPoint); err != nil {
		return err
	}
	return safepath.RemoveAll(context.WithoutCancel(ctx), dir)
}

func (v *Volumes) unstageIfUnused(ctx context.Context, g globalMount) error {
	unlock, err := v.lockVolume(ctx, g.volumeID)
	if err != nil {
		return err
	}
	defer unlock()
	if _, recorded := v.tracker.globalMount(g); !recorded || v.tracker.hasPods(g) {
		return nil
	}
	d, err := v.awaitDriver(ctx, g.driver, 0)
	if err == nil {
		err = v.unstage(ctx, d, g)
	}
	if err != nil {
		return fmt.Errorf("unstage %s: %w", g.uniqueName(), err)
	}
	return nil
}

// checkNoOtherMounts fails if the staged file system is also mounted elsewhere, by hand or for a
// pod whose vol_data.json is lost. After an unstage it would be detached while in use.
func checkNoOtherMounts(staging string) error {
	if !disk.MayBeMounted(staging) {
		return nil
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	if others := references(mounts, staging); len(others) > 0 {
		return fmt.Errorf("%s is still mounted by other references %q", staging, others)
	}
	return nil
}

// references returns the other mount points of a staged file system. It matches the staging path
// by its suffix, because the root directory may be a symlink, or be mounted in several places.
func references(mounts []*mountinfo.Info, staging string) (others []string) {
	stages := filepath.Join("/plugins", Plugin) + "/"
	own := staging[strings.LastIndex(staging, stages):]
	var staged *mountinfo.Info
	for _, mount := range mounts {
		if strings.HasSuffix(mount.Mountpoint, own) {
			staged = mount
		}
	}
	for _, mount := range mounts {
		switch {
		case staged == nil, mount.Major != staged.Major, mount.Minor != staged.Minor, mount.Root != staged.Root, strings.Contains(mount.Mountpoint, own):
		case strings.Contains(mount.Mountpoint, stages):
			// Two volumes staged from one export would block each other's unstage for ever.
			return nil
		default:
			others = append(others, mount.Mountpoint)
		}
	}
	return others
}
