package disk

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"keelson/internal/safepath"
)

// MayBeMounted reports whether path is a mount point. One that cannot be examined counts as a broken mount.
func MayBeMounted(path string) bool {
	mounted, err := safepath.IsMountPoint(path)
	return mounted || err != nil
}

// MakeMountPoint creates a directory to mount at, unless something is mounted there.
func MakeMountPoint(dir string) (mounted bool, err error) {
	if mounted, err = safepath.IsMountPoint(dir); err != nil || mounted {
		return mounted, err
	}
	return false, os.MkdirAll(dir, Private)
}

// Mounts returns the entries of the mount table that a filter selects for path. It resolves
// symlinks only in the path's parent, because the path itself may be a hung mount.
func Mounts(path string, filter func(string) mountinfo.FilterFunc) ([]*mountinfo.Info, error) {
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	return mountinfo.GetMounts(filter(filepath.Join(parent, filepath.Base(path))))
}

// WatchMounts calls changed, which must not block, after each change of the mount table, until the result is closed.
func WatchMounts(changed func()) (io.Closer, error) {
	file, err := os.Open("/proc/self/mountinfo")
	if err != nil {
		return nil, err
	}
	go func() {
		// The file is always readable, but Go's poller is edge-triggered, and each change of the table is an edge.
		if conn, err := file.SyscallConn(); err == nil {
			_ = conn.Read(func(uintptr) bool { changed(); return false }) // returns when the file is closed
		}
	}()
	return file, nil
}

// Bind mounts source at target, which must exist.
func Bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind mount at %s: %w", target, err)
	}
	return nil
}

// BindFile mounts a file or device at target, unless something is mounted there.
func BindFile(source, target string) error {
	if mounted, err := safepath.IsMountPoint(target); err != nil || mounted {
		return err
	}
	if err := Touch(target); err != nil {
		return err
	}
	return Bind(source, target)
}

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
