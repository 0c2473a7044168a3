package safepath

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ErrMounted means that a removal stopped at a mount point.
var ErrMounted = errors.New("something is mounted there")

// RemoveAll removes path, if it exists, and all beneath it. It follows no symlink,
// and stops with ErrMounted at a mount point.
func RemoveAll(ctx context.Context, path string) error { return removeTree(ctx, path, false) }

// UnmountAndRemoveAll is RemoveAll, but unmounts what it meets. The files behind
// a mount are left as they are.
func UnmountAndRemoveAll(ctx context.Context, path string) error { return removeTree(ctx, path, true) }

func removeTree(ctx context.Context, path string, unmount bool) error {
	parent, err := OpenRoot(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer discard(parent)
	name := filepath.Base(path)
	if gone, err := removeEntry(parent, name, unmount); gone || err != nil {
		return err
	}
	c := &cursor{}
	if err := c.enter(parent, name); err != nil {
		return removalError(parent, name, err)
	}
	defer c.close()
	if err := removeContents(ctx, c, unmount); err != nil {
		return err
	}
	return removalError(parent, name, unix.Unlinkat(fd(parent), name, unix.AT_REMOVEDIR))
}

// removeContents removes everything beneath a cursor's root. Removing entries can reorder a listing, so each
// directory is listed again until it is empty. The second listing removes the subdirectories that the first emptied.
func removeContents(ctx context.Context, c *cursor, unmount bool) error {
	// Between two removals there are at most two new listings, unless a directory has entries that it does not list.
	const maxListings = 8
	for listings, noneLeft := 0, true; ctx.Err() == nil; {
		name, err := c.next()
		switch dir := c.current(); {
		case err == nil:
			var gone bool
			if gone, err = removeEntry(dir.File, name, unmount); gone {
				listings, noneLeft = 0, false
			} else if err == nil {
				err = c.enter(dir.File, name)
				noneLeft = err == nil
				err = removalError(dir.File, name, err)
			}
		case !errors.Is(err, io.EOF):
		case noneLeft && c.atRoot():
			return nil
		case noneLeft:
			noneLeft, err = false, c.leave()
		case listings == maxListings:
			err = removalError(dir.File, "", unix.ENOTEMPTY)
		default:
			listings, noneLeft = listings+1, true
			err = dir.rewind()
			err = removalError(dir.File, "", err)
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// removeEntry removes a file or an empty directory. A directory that is not empty is no error.
func removeEntry(dir *os.File, name string, unmount bool) (gone bool, err error) {
	if err = unix.Unlinkat(fd(dir), name, 0); errors.Is(err, unix.EISDIR) {
		err = unix.Unlinkat(fd(dir), name, unix.AT_REMOVEDIR)
	}
	switch {
	case errors.Is(err, unix.ENOTEMPTY), errors.Is(err, unix.EEXIST):
		return false, nil
	case isMountError(err) && unmount:
		if err = Unmount(ProcPath(dir) + "/" + name); err == nil {
			return removeEntry(dir, name, false)
		}
	}
	err = removalError(dir, name, err)
	return err == nil, err
}

// removalError wraps a failure to remove an entry. It returns nil if the entry does not exist.
func removalError(dir *os.File, name string, err error) error {
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if isMountError(err) {
		err = ErrMounted
	}
	return fmt.Errorf("remove %q: %w", filepath.Join(Path(dir), name), err)
}

// isMountError recognises the kernel's answers to opening and to removing a mount point.
func isMountError(err error) bool { return errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EBUSY) }
