package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

// minCopyLimit fits a ConfigMap or Secret of the largest size, however low the pod's memory limit is.
const minCopyLimit = 4 << 20

// A subPathMount is one subPath of a container, and the host path that the runtime mounts for it.
type subPathMount struct{ subPath, target string }

// bindCopies bind-mounts a container's subPaths of a projection, all from one version.
//
// They are copies, because each update deletes the previous version: the runtime cannot mount a
// deleted file, and a deleted directory is empty. The copies are on a tmpfs that only the bind
// mounts refer to, so the kernel frees it with the last of them.
func (v *Volumes) bindCopies(ctx context.Context, pod *v1.Pod, from *contents, subPaths []subPathMount) (err error) {
	all, err := from.files()
	if err != nil {
		return err
	}
	limit := copyLimit(pod, v.options.Node().Status.Allocatable)
	files, err := selectSubPaths(all, subPaths, limit)
	if err != nil {
		return err
	}
	dir := filepath.Join(filepath.Dir(subPaths[0].target), "copy")
	// A run that was killed here may have left it mounted.
	if err := errors.Join(safepath.Unmount(dir), os.MkdirAll(dir, disk.Private)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, disk.RemoveMountPoint(dir)) }()
	if err := v.mountTmpfs(dir, int64(limit)); err != nil {
		return err
	}
	if err := v.fillCopy(ctx, pod, dir, files, subPaths); err != nil {
		return err
	}
	for _, p := range subPaths {
		if err := rebind(filepath.Join(dir, inVersion(p.subPath)), p.target); err != nil {
			return err
		}
	}
	return nil
}

func (v *Volumes) fillCopy(ctx context.Context, pod *v1.Pod, dir string, files payload, subPaths []subPathMount) error {
	if err := writeFiles(ctx, dir, files); err != nil {
		return err
	}
	// A subPath that the volume does not have becomes an empty directory.
	for _, p := range subPaths {
		if err := safepath.MkdirAll(dir, inVersion(p.subPath), fs.ModePerm); err != nil {
			return err
		}
	}
	if err := v.applyFSGroup(ctx, pod, dir, readOnly); err != nil || v.options.SELinux {
		return err
	}
	// From here on, nothing on the node can remove or change the files.
	if err := unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""); err != nil {
		return fmt.Errorf("make %s read-only: %w", dir, err)
	}
	return nil
}

// inVersion returns the path within a version to which a subPath leads.
func inVersion(subPath string) string {
	if subPath = filepath.Clean(subPath); firstElement(subPath) == dataLink {
		return filepath.Clean("." + strings.TrimPrefix(subPath, dataLink))
	}
	return subPath
}

// selectSubPaths returns the files at or beneath one of the subPaths.
func selectSubPaths(all payload, subPaths []subPathMount, limit int) (payload, error) {
	wanted, b := sets.New[string](), newPayloadBuilder(limit, "the memory that a pod's copies for subPaths may take")
	for _, p := range subPaths {
		// A subPath that the volume does not have still needs its directories.
		if err := b.reserve(inVersion(p.subPath), 0); err != nil {
			return nil, err
		}
		wanted.Insert(inVersion(p.subPath))
	}
	for path, f := range all {
		at := path
		for !wanted.Has(at) && at != "." {
			at = filepath.Dir(at)
		}
		if wanted.Has(at) {
			if err := b.add(path, f); err != nil {
				return nil, err
			}
		}
	}
	return b.files, nil
}

// copyLimit returns the size limit of one container's copy of one volume. The copies are not charged to the pod's
// cgroup, so together they are limited to maxPodPayload, and to the size that one of the pod's tmpfs volumes may have.
func copyLimit(pod *v1.Pod, allocatable v1.ResourceList) int {
	pairs := sets.New[[2]string]()
	for c := range podspec.Containers(pod) {
		for _, mount := range c.VolumeMounts {
			if mount.SubPath != "" || mount.SubPathExpr != "" {
				pairs.Insert([2]string{c.Name, mount.Name})
			}
		}
	}
	copies := int64(max(pairs.Len(), 1))
	limit := maxPodPayload / copies
	if size := tmpfsSize(pod, nil, allocatable); size > 0 {
		limit = min(limit, max(size/copies, minCopyLimit))
	}
	return int(limit)
}
