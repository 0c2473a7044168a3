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

// minCopyLimit leaves room for a ConfigMap or Secret of the largest size, however small the pod is.
const minCopyLimit = 4 << 20

// A subPathMount is one subPath of a container, and the place where the runtime looks for it.
type subPathMount struct{ subPath, target string }

// bindCopies gives a container the parts of a projection that it asks for, all of one version.
//
// They are copies, since each edit deletes the version before it: the runtime cannot mount a
// deleted file, and a deleted folder is empty. The copies are on a tmpfs that nothing but the
// binds holds, so the kernel frees them with the last bind.
func (v *Volumes) bindCopies(ctx context.Context, pod *v1.Pod, from *contents, parts []subPathMount) (err error) {
	all, err := from.files()
	if err != nil {
		return err
	}
	limit := copyLimit(pod, v.node().Status.Allocatable)
	files, err := selectSubPaths(all, parts, limit)
	if err != nil {
		return err
	}
	dir := filepath.Join(filepath.Dir(parts[0].target), "copy")
	// A run that was killed here may have left it mounted.
	if err := errors.Join(safepath.Unmount(dir), os.MkdirAll(dir, disk.Private)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, disk.RemoveMountPoint(dir)) }()
	if err := v.mountTmpfs(dir, int64(limit)); err != nil {
		return err
	}
	if err := v.fillCopy(ctx, pod, dir, files, parts); err != nil {
		return err
	}
	for _, p := range parts {
		source := filepath.Join(dir, inVersion(p.subPath))
		info, err := os.Stat(source)
		if err == nil {
			err = rebind(source, info, p.target)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (v *Volumes) fillCopy(ctx context.Context, pod *v1.Pod, dir string, files payload, parts []subPathMount) error {
	if err := writeFiles(ctx, dir, files); err != nil {
		return err
	}
	root, err := safepath.Pin(dir)
	if err != nil {
		return err
	}
	defer discard(root)
	// A part that the volume lacks is an empty folder.
	for _, p := range parts {
		if err := safepath.MkdirAll(root, inVersion(p.subPath), fs.ModePerm); err != nil {
			return err
		}
	}
	if err := v.applyFSGroup(ctx, pod, dir, readOnly); err != nil || v.selinux {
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

// selectSubPaths returns the files that are, or are beneath, one of the parts.
func selectSubPaths(all payload, parts []subPathMount, limit int) (payload, error) {
	wanted, d := sets.New[string](), newPayloadBuilder(limit, "the memory that a pod's copies for subPaths may take")
	for _, p := range parts {
		// A part that the volume lacks still takes its folders.
		if err := d.reserve(inVersion(p.subPath), 0); err != nil {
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
			if err := d.add(path, f); err != nil {
				return nil, err
			}
		}
	}
	return d.files, nil
}

// copyLimit returns what one container's copy of one volume may take. The pod is not charged
// for its copies, so they share the size that one of its Secrets may have, and a podBudget.
func copyLimit(pod *v1.Pod, allocatable v1.ResourceList) int {
	users := int64(countSubPathCopies(pod))
	limit := maxPodPayload / users
	if size := tmpfsSize(pod, nil, allocatable); size > 0 {
		limit = min(limit, max(size/users, minCopyLimit))
	}
	return int(limit)
}

// countSubPathCopies counts, for each container, the volumes of which it mounts parts.
func countSubPathCopies(pod *v1.Pod) int {
	users := sets.New[[2]string]()
	for c := range podspec.Containers(pod) {
		for _, mount := range c.VolumeMounts {
			if mount.SubPath != "" || mount.SubPathExpr != "" {
				users.Insert([2]string{c.Name, mount.Name})
			}
		}
	}
	return max(users.Len(), 1)
}
