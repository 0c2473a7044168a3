package safepath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

var errOldKernel = errors.New("volumes need openat2 and the mount attributes of statx, which came with Linux 5.8")

// IsMountPoint reports whether something is mounted at path, which need not
// exist. It sees bind mounts, and does not wait for a dead file server.
func IsMountPoint(path string) (bool, error) {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, 0, &stat)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, nil
	case err != nil:
		return false, &fs.PathError{Op: "statx", Path: path, Err: err}
	case stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT == 0:
		return false, errOldKernel
	}
	return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0, nil
}

// Unmount removes every mount at path, which need not exist.
func Unmount(path string) error {
	for {
		err := unmountTop(path)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return fmt.Errorf("unmount %s: %w", path, err)
		}
	}
}

func unmountTop(path string) error {
	if err := unix.Unmount(path, unix.UMOUNT_NOFOLLOW); !errors.Is(err, unix.EBUSY) {
		return err
	}
	// The mount is busy, or has submounts. Those may be peers of the host's own mounts, to which a
	// lazy unmount would propagate unless they are made private first.
	top, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer discard(top)
	if err := unix.Mount("", ProcPath(top), "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	return unix.Unmount(path, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)
}
