package safepath

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// removalDepth bounds the descriptors that a removal holds open.
	removalDepth = 64
	// batch bounds the names held in memory for each open folder.
	batch = 512
)

// ErrMounted means that a removal stopped at a mount point.
var ErrMounted = errors.New("something is mounted there")

// RemoveAll removes path, if it exists, and all beneath it. It follows no link,
// and stops with ErrMounted at a mount point.
func RemoveAll(ctx context.Context, path string) error { return removeTree(ctx, path, false) }

// UnmountAndRemoveAll is RemoveAll, but unmounts what it meets. The files behind
// a mount are left as they are.
func UnmountAndRemoveAll(ctx context.Context, path string) error { return removeTree(ctx, path, true) }

func removeTree(ctx context.Context, path string, unmount bool) error {
	parent, err := Pin(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer discard(parent)
	return removal{unmount: unmount}.remove(ctx, parent, filepath.Base(path))
}

// A removal is a position in a tree that is being removed.
type removal struct {
	unmount bool
	top     *os.File
	depth   int
}

func (r removal) remove(ctx context.Context, parent *os.File, name string) error {
	path := filepath.Join(parent.Name(), name)
	dir, err := unlinkOrOpen(parent, name)
	if isMountError(err) && r.unmount {
		if err = Unmount(Alias(parent) + "/" + name); err == nil {
			dir, err = unlinkOrOpen(parent, name)
		}
	}
	if isMountError(err) {
		err = ErrMounted
	}
	if err != nil {
		return fmt.Errorf("remove %q: %w", path, err)
	} else if dir == nil {
		return nil
	}
	defer discard(dir)

	if r.depth == removalDepth {
		// A pod can nest folders without end. The rest moves up, for a later pass.
		err = unix.Renameat(fd(parent), name, fd(r.top), rand.Text())
	} else if err = r.empty(ctx, dir); err != nil {
		return err
	} else {
		err = unix.Unlinkat(fd(parent), name, unix.AT_REMOVEDIR)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("remove %q: %w", path, err)
	}
	return nil
}

func (r removal) empty(ctx context.Context, dir *os.File) error {
	if r.depth++; r.top == nil {
		r.top = dir
	}
	for ctx.Err() == nil {
		// Removing entries can reorder a folder, so each batch is read from the start.
		if _, err := dir.Seek(0, io.SeekStart); err != nil {
			return err
		}
		names, err := dir.Readdirnames(batch)
		if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		for _, name := range names {
			if err := r.remove(ctx, dir, name); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// unlinkOrOpen removes an entry and returns nil, unless it is a folder.
func unlinkOrOpen(parent *os.File, name string) (dir *os.File, err error) {
	if err = unix.Unlinkat(fd(parent), name, 0); errors.Is(err, unix.EISDIR) {
		dir, err = openEntry(parent, name, unix.O_RDONLY|unix.O_DIRECTORY)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return dir, err
}

// isMountError recognises unlinkOrOpen's answers for a mounted folder and a mounted file.
func isMountError(err error) bool { return errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EBUSY) }
