package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/safepath"
	"keelson/internal/steps"
)

// The permissions that fsGroup adds to each file.
const (
	readWrite fs.FileMode = 0o660
	readOnly  fs.FileMode = 0o440
)

// progressInterval is how often a long change of ownership is reported.
const progressInterval = 30 * time.Second

// applyFSGroupByPolicy is applyFSGroup for a persistent volume, which honours fsGroupChangePolicy.
func (v *Volumes) applyFSGroupByPolicy(ctx context.Context, pod *v1.Pod, dir string) error {
	if policy := pod.Spec.SecurityContext.FSGroupChangePolicy; policy != nil && *policy == v1.FSGroupChangeOnRootMismatch {
		if root, err := os.Stat(dir); err != nil || hasGroupAccess(root, *fsGroup(pod), readWrite) {
			return err
		}
	}
	return v.applyFSGroup(ctx, pod, dir, readWrite)
}

// applyFSGroup changes the group and mode of everything in dir, if the pod has an fsGroup. It
// changes dir itself last, so if dir matches, the whole change was completed.
func (v *Volumes) applyFSGroup(ctx context.Context, pod *v1.Pod, dir string, access fs.FileMode) error {
	group := fsGroup(pod)
	if group == nil {
		return nil
	}
	var files int
	var refused error
	reported := time.Now()
	err := safepath.Walk(ctx, dir, func(file *os.File, info fs.FileInfo) error {
		if files++; files%1000 == 0 {
			steps.Report(ctx, "giving the volume's files to fsGroup %d: %d done", *group, files)
		}
		if time.Since(reported) >= progressInterval {
			reported = time.Now()
			v.warn(pod, "VolumePermissionChangeInProgress", fmt.Sprintf(
				"Setting volume ownership for %s, processed %d files. fsGroupChangePolicy: OnRootMismatch avoids this at each start.", dir, files))
		}
		err := chownToGroup(file, info, *group, access)
		// An immutable file, or a file system without owners, must not keep a pod from starting.
		if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EROFS) || errors.Is(err, errors.ErrUnsupported) {
			refused = err
			return nil
		}
		return err
	})
	if refused != nil {
		slog.Warn("Some files were not given to the pod's fsGroup", "volume", dir, "error", refused)
	}
	if err != nil {
		return fmt.Errorf("apply fsGroup %d: %w", *group, err)
	}
	return nil
}

func chownToGroup(file *os.File, info fs.FileInfo, group int64, access fs.FileMode) error {
	if hasGroupAccess(info, group, access) {
		return nil
	}
	if err := unix.Fchownat(int(file.Fd()), "", -1, int(group), unix.AT_EMPTY_PATH); err != nil {
		return fmt.Errorf("change the group of %q: %w", safepath.Path(file), err)
	}
	if info.Mode()&fs.ModeSymlink != 0 {
		return nil
	}
	if err := os.Chmod(safepath.ProcPath(file), groupMode(info.Mode(), access)); err != nil {
		return fmt.Errorf("change the mode of %q: %w", safepath.Path(file), errors.Unwrap(err))
	}
	return nil
}

// groupMode adds access to a mode. A directory also gets the setgid bit, so that new files inherit its group.
func groupMode(mode, access fs.FileMode) fs.FileMode {
	if mode.IsDir() {
		return mode | access | 0o110 | fs.ModeSetgid
	}
	return mode | access
}

func hasGroupAccess(info fs.FileInfo, group int64, access fs.FileMode) bool {
	return groupOf(info) == group && info.Mode() == groupMode(info.Mode(), access)
}

func groupOf(info fs.FileInfo) int64 { return int64(info.Sys().(*syscall.Stat_t).Gid) }

func fsGroup(pod *v1.Pod) *int64 { return securityOf(pod).FSGroup }

func securityOf(pod *v1.Pod) v1.PodSecurityContext {
	return ptr.Deref(pod.Spec.SecurityContext, v1.PodSecurityContext{})
}
