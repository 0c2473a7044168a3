// Package safepath owns access to directories that a pod can change while the agent works on them.
// The kernel resolves each path relative to an open file descriptor (openat2), so no symlink or
// mount that a pod creates can lead outside the directory.
package safepath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrEscapes means that a path leads out of the directory that must contain it.
var ErrEscapes = errors.New("a link leads outside the volume")

// Open opens path beneath root with O_PATH. It follows relative symlinks that stay beneath root.
func Open(root *os.File, path string) (*os.File, error) {
	const beneath = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_MAGICLINKS
	// Without O_DIRECTORY, an automount point itself would be opened, and not what it mounts.
	name := filepath.Join(root.Name(), path)
	file, err := openAt(root, path, name, unix.O_PATH|unix.O_DIRECTORY, beneath)
	if errors.Is(err, unix.ENOTDIR) {
		file, err = openAt(root, path, name, unix.O_PATH, beneath)
	}
	if errors.Is(err, unix.EXDEV) {
		return nil, fmt.Errorf("open %q: %w", path, ErrEscapes)
	}
	return file, err
}

// OpenRoot opens a trusted directory with O_PATH: one that the agent or the node's administrator chose.
func OpenRoot(path string) (*os.File, error) {
	return os.OpenFile(path, unix.O_PATH|unix.O_DIRECTORY, 0)
}

// MkdirAll makes the missing directories of path beneath the trusted directory dir, with exactly this mode.
func MkdirAll(dir, path string, mode fs.FileMode) error {
	root, err := OpenRoot(dir)
	if err != nil {
		return err
	}
	defer discard(root)
	parent := "."
	for name := range strings.SplitSeq(filepath.Clean(path), "/") {
		if err := mkdir(root, parent, name, mode); err != nil {
			return err
		}
		parent = filepath.Join(parent, name)
	}
	return nil
}

func mkdir(root *os.File, parent, name string, mode fs.FileMode) error {
	dir, err := Open(root, parent)
	if err != nil {
		return err
	}
	defer discard(dir)
	if err := unix.Mkdirat(fd(dir), name, uint32(mode.Perm())); errors.Is(err, unix.EEXIST) {
		return nil
	} else if err != nil {
		return fmt.Errorf("make folder %q: %w", filepath.Join(parent, name), err)
	}
	made, err := openDir(dir, name)
	if err != nil {
		return err
	}
	defer discard(made)
	return made.Chmod(mode)
}

// ProcPath returns the /proc/self/fd path of an open file, for the system calls that take no file descriptor.
func ProcPath(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(fd(file)) }

// Path returns a file's current path, for a message. If the path is too long for the kernel, it
// returns only the last element.
func Path(file *os.File) string {
	if path, err := os.Readlink(ProcPath(file)); err == nil {
		return path
	}
	return ".../" + file.Name()
}

// openEntry opens a name in a directory. It follows no symlink, and fails with EXDEV on a mount point.
// The file does not get its whole path as its Name, since a pod chooses how long that is.
func openEntry(dir *os.File, name string, flags uint64) (*os.File, error) {
	return openAt(dir, name, name, flags|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV|unix.RESOLVE_NO_SYMLINKS)
}

func openAt(dir *os.File, path, name string, flags, resolve uint64) (*os.File, error) {
	// The kernel gives up on a lookup of ".." if anything was renamed or mounted meanwhile.
	const tries = 128
	for try := 1; ; try++ {
		opened, err := unix.Openat2(fd(dir), path, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: resolve})
		switch {
		case err == nil:
			return os.NewFile(uintptr(opened), name), nil
		case errors.Is(err, unix.ENOSYS):
			return nil, errOldKernel
		case try == tries || !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR):
			return nil, fmt.Errorf("open %q: %w", path, err)
		}
	}
}

func fd(file *os.File) int { return int(file.Fd()) }

// discard closes a file that nothing was written to.
func discard(file *os.File) { _ = file.Close() }
