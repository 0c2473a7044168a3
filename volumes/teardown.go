package volumes

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

// PodDirs returns the pods that have a directory on disk.
func (v *Volumes) PodDirs() ([]types.UID, error) {
	entries, err := disk.List(v.layout.pods())
	var uids []types.UID
	for _, entry := range entries {
		if entry.IsDir() {
			uids = append(uids, types.UID(entry.Name()))
		}
	}
	return uids, err
}

// TearDown tears down the volumes of a pod whose containers have stopped. It needs nothing from the
// API, and never deletes the files inside a mount.
func (v *Volumes) TearDown(ctx context.Context, uid types.UID) error {
	if err := checkName("pod UID", string(uid)); err != nil {
		return err
	}
	if err := v.cancelOperations(ctx, uid); err != nil {
		return err
	}
	if v.options.Certificates != nil {
		v.options.Certificates.Forget(uid)
	}
	// The bind mounts of subPaths keep their volumes busy, so remove them first.
	if subPaths := v.layout.pod(uid, subPathsDir); exists(subPaths) {
		if err := disk.RemoveCovered(subPaths); err != nil {
			return err
		}
		if err := safepath.UnmountAndRemoveAll(ctx, subPaths); err != nil {
			return err
		}
	}
	// CSI comes last, so that a slow driver does not delay freeing memory and disk space.
	err := errors.Join(safepath.RemoveAll(ctx, v.layout.readyFilesDir(uid)), safepath.RemoveAll(ctx, v.layout.pod(uid, claimsDir)),
		v.tearDownAll(ctx, uid, volumesDir), v.tearDownAll(ctx, uid, devicesDir))
	if v.csi != nil {
		err = errors.Join(err, v.csi.TearDown(ctx, uid))
	}
	if err != nil {
		return err
	}
	return errors.Join(safepath.RemoveAll(ctx, v.layout.pod(uid, volumesDir)), safepath.RemoveAll(ctx, v.layout.pod(uid, devicesDir)))
}

// RemovePodDir tears down a pod's volumes and removes its directory.
func (v *Volumes) RemovePodDir(uid types.UID) error {
	ctx, cancel := context.WithTimeout(context.Background(), operationTimeout)
	defer cancel()
	if err := v.TearDown(ctx, uid); err != nil {
		return err
	}
	return safepath.RemoveAll(ctx, v.layout.pod(uid))
}

// tearDownAll tears down the volumes in a pod's volumesDir or devicesDir, except those that a CSI driver must unpublish.
func (v *Volumes) tearDownAll(ctx context.Context, uid types.UID, area string) error {
	pluginDirs, err := disk.List(v.layout.pod(uid, area))
	failures := []error{err}
	for _, pluginDir := range pluginDirs {
		plugin := pluginName(strings.Replace(pluginDir.Name(), "~", "/", 1))
		if !pluginDir.IsDir() || plugin == csiPlugin && v.csi != nil {
			continue
		}
		tearDown := findKind(func(k kind) bool { return k.plugin == plugin }).tearDown
		if tearDown == nil {
			tearDown = (*Volumes).tearDownUnsupported
		}
		volumes, err := disk.List(v.layout.pod(uid, area, pluginDir.Name()))
		failures = append(failures, err)
		for _, volume := range volumes {
			began := time.Now()
			err := tearDown(v, ctx, volumeDir{uid, area, plugin, volume.Name()})
			if v.observe(string(plugin), "volume_unmount", false, began, err); err != nil {
				failures = append(failures, fmt.Errorf("release volume %q: %w", volume.Name(), err))
			}
		}
	}
	return errors.Join(failures...)
}
