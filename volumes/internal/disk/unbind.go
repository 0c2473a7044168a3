package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"keelson/internal/safepath"
)

// RemoveCovered removes the mount points, at or beneath path, at which one mount is stacked on another.
//
// When the host mounts over the source of a bind mount, the kernel propagates a copy on top of the
// bind mount, and unmounting that copy would unmount the host's own. Removing the mount point from
// another mount namespace is the only way to drop a mount without propagation.
func RemoveCovered(path string) error {
	if _, err := os.Lstat(filepath.Dir(path)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	mounts, err := Mounts(path, mountinfo.PrefixFilter)
	if err != nil {
		return err
	}
	mountPoints := map[int]string{}
	for _, mount := range mounts {
		mountPoints[mount.ID] = mount.Mountpoint
	}
	for _, mount := range mounts {
		if mountPoints[mount.Parent] == mount.Mountpoint {
			if err := inPrivateMountNamespace(func() error { return RemoveMountPoint(mount.Mountpoint) }); err != nil {
				return fmt.Errorf("remove %s, which another mount covers: %w", mount.Mountpoint, err)
			}
		}
	}
	return nil
}

// inPrivateMountNamespace runs work on a thread with a private copy of the mount table. The thread exits afterwards.
func inPrivateMountNamespace(work func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot exit, and /proc/self shows its mounts. Keep it locked, so that the next
			// goroutine gets another thread.
			defer runtime.UnlockOSThread()
			done <- inPrivateMountNamespace(work)
			return
		}
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
		}
		if err == nil {
			err = work()
		}
		done <- err
	}()
	return <-done
}

// RemoveMountPoint unmounts a path and removes it. It fails if the directory still has files: they
// were written while the mount was missing, and may be a user's data.
func RemoveMountPoint(path string) error {
	if err := safepath.Unmount(path); err != nil {
		return err
	}
	return Remove(path)
}

// UnbindDevice undoes BindFile for a raw device.
func UnbindDevice(path string) error {
	if err := detachLoops(path); err != nil {
		return err
	}
	return RemoveMountPoint(path)
}

// detachLoops frees the loop devices over a file. A stock kubelet holds each raw device open with one.
func detachLoops(path string) error {
	path, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	devices, err := List("/sys/block")
	if err != nil {
		return err
	}
	for _, device := range devices {
		backing, err := os.ReadFile(filepath.Join("/sys/block", device.Name(), "loop", "backing_file"))
		if err != nil || strings.TrimSuffix(string(backing), "\n") != path {
			continue
		}
		loop, err := os.Open(filepath.Join("/dev", device.Name()))
		if err != nil {
			return err
		}
		err = unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_CLR_FD, 0)
		_ = loop.Close()
		if err != nil && !errors.Is(err, unix.ENXIO) {
			return fmt.Errorf("detach %s: %w", loop.Name(), err)
		}
	}
	return nil
}
