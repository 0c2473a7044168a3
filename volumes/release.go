package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
	"keelson/internal/steps"
	"keelson/volumes/internal/disk"
)

// PodDirs returns the pods that have a folder on disk.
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

// Release unmounts and removes the volumes of a pod whose containers have stopped.
// It needs nothing but the disk, and never touches the files behind a mount.
func (v *Volumes) Release(ctx context.Context, uid types.UID) error {
	if err := checkName("pod UID", string(uid)); err != nil {
		return err
	}
	if err := v.cancelOperations(ctx, uid); err != nil {
		return err
	}
	// These hold the volumes that they are parts of, so they go first.
	if subPaths := v.layout.pod(uid, subPathsDir); exists(subPaths) {
		if err := disk.RemoveCovered(subPaths); err != nil {
			return err
		}
		if err := safepath.UnmountAndRemoveAll(ctx, subPaths); err != nil {
			return err
		}
	}
	// Drivers come last, so that a slow one keeps no memory or disk from being freed.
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

// RemovePodDir releases a pod's volumes and removes its folder.
func (v *Volumes) RemovePodDir(uid types.UID) error {
	ctx, cancel := context.WithTimeout(context.Background(), operationTimeout)
	defer cancel()
	if err := v.Release(ctx, uid); err != nil {
		return err
	}
	return safepath.RemoveAll(ctx, v.layout.pod(uid))
}

// tearDownAll releases what is in a pod's volumesDir or devicesDir, except what a CSI driver must.
func (v *Volumes) tearDownAll(ctx context.Context, uid types.UID, area string) error {
	kinds, err := disk.List(v.layout.pod(uid, area))
	failures := []error{err}
	for _, k := range kinds {
		if !k.IsDir() || kind(k.Name()) == kindCSI && v.csi != nil {
			continue
		}
		volumes, err := disk.List(v.layout.pod(uid, area, k.Name()))
		failures = append(failures, err)
		for _, volume := range volumes {
			began := time.Now()
			err := v.release(ctx, uid, area, kind(k.Name()), volume.Name())
			if v.observe(strings.Replace(k.Name(), "~", "/", 1), "volume_unmount", false, began, err); err != nil {
				failures = append(failures, fmt.Errorf("release volume %q: %w", volume.Name(), err))
			}
		}
	}
	return errors.Join(failures...)
}

// release undoes the work for one kind of volume.
func (v *Volumes) release(ctx context.Context, uid types.UID, area string, k kind, name string) error {
	dir := v.layout.pod(uid, area, string(k), name)
	switch k {
	case kindEmptyDir, kindConfigMap, kindSecret, kindDownwardAPI, kindProjected:
		return safepath.UnmountAndRemoveAll(ctx, dir)
	case kindNFS:
		steps.Report(ctx, "unmounting NFS volume %s", name)
		return disk.RemoveMountPoint(dir)
	case kindLocal:
		done, err := v.locks.Take(ctx, "PersistentVolume "+name)
		if err != nil {
			return err
		}
		defer done()
		if area == devicesDir {
			return v.unmapLocal(uid, name)
		}
		return v.unmountLocal(uid, name)
	case kindCSI:
		return checkAbandoned(dir)
	default:
		return v.tearDownUnsupported(ctx, uid, area, k, name)
	}
}

// checkAbandoned passes a CSI volume, on a node that runs no drivers, if nothing is left
// of it but its folder. Otherwise its driver has to undo it, and needs the records there.
func checkAbandoned(dir string) error {
	parent, err := filepath.EvalSymlinks(filepath.Dir(dir))
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(filepath.Join(parent, filepath.Base(dir))))
	if err != nil {
		return err
	}
	if len(mounts) == 0 {
		if info, err := os.Stat(dir); err != nil || info.Mode()&fs.ModeDevice == 0 {
			return nil
		}
	}
	return fmt.Errorf("%s is still in place, and csi volumes need an API server", dir)
}
