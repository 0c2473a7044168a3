package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// A loop is an open loop device. While it is open, it cannot be given another file.
type loop struct {
	*os.File
	number  uint64 // its own device number
	backing *unix.LoopInfo64
}

// DetachLoops detaches the loop devices that are backed by a file below dir, and those stacked on them.
// Loop devices belong to no namespace, and the path that one reports is that of the namespace in which
// it was made, so files are matched by inode. A device in use is detached at its last close.
func DetachLoops(dir string) error {
	loops := openLoops()
	if len(loops) == 0 {
		return nil
	}
	ours := map[uint64]bool{}
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return nil // what cannot be read is not known to be ours
		}
		if info, err := entry.Info(); err == nil {
			stat := info.Sys().(*syscall.Stat_t)
			for _, l := range loops {
				if l.backing.Device == stat.Dev && l.backing.Inode == stat.Ino {
					ours[l.number] = true
				}
			}
		}
		return nil
	})
	var errs error
	for _, l := range loops {
		if ours[l.number] || ours[l.backing.Rdevice] {
			if err := unix.IoctlSetInt(int(l.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
				errs = errors.Join(errs, fmt.Errorf("detach %s: %w", l.Name(), err))
			}
		}
		errs = errors.Join(errs, l.Close())
	}
	return errs
}

// openLoops skips the devices that are detached while it looks.
func openLoops() (loops []loop) {
	attached, _ := filepath.Glob("/sys/block/loop*/loop")
	for _, path := range attached {
		file, err := os.Open("/dev/" + filepath.Base(filepath.Dir(path)))
		if err != nil {
			continue
		}
		var stat unix.Stat_t
		backing, err := unix.IoctlLoopGetStatus64(int(file.Fd()))
		if err != nil || unix.Fstat(int(file.Fd()), &stat) != nil {
			_ = file.Close()
			continue
		}
		loops = append(loops, loop{file, stat.Rdev, backing})
	}
	return loops
}
