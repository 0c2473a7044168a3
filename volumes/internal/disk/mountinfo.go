package disk

import (
	"io"
	"os"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
)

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
