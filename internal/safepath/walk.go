package safepath

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A Visitor is given an open file, usually with O_PATH, which may be a symlink. The file's Name is
// only its last element; Path gives the whole.
type Visitor func(file *os.File, info fs.FileInfo) error

// Walk visits everything beneath a directory, at any depth, and the directory itself
// last. It follows no symlink beneath the root, and skips mounts. What is moved
// meanwhile may be missed, or visited twice.
func Walk(ctx context.Context, path string, visit Visitor) error {
	root, err := OpenRoot(path)
	if err != nil {
		return err
	}
	c := &cursor{}
	err = c.enter(root, ".")
	discard(root)
	if err != nil {
		return err
	}
	defer c.close()
	for ctx.Err() == nil {
		name, err := c.next()
		switch {
		case err == nil:
			err = visitEntry(c, name, visit)
		case errors.Is(err, io.EOF) && !c.atRoot():
			err = c.leave()
		case errors.Is(err, io.EOF):
			root := c.current().File
			info, err := root.Stat()
			if err != nil {
				return err
			}
			return visit(root, info)
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// visitEntry visits a name in the current directory, and enters it if it is a directory.
func visitEntry(c *cursor, name string, visit Visitor) error {
	file, err := openEntry(c.current().File, name, unix.O_PATH)
	if errors.Is(err, unix.EXDEV) || errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer discard(file)
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := visit(file, info); err != nil || !info.IsDir() {
		return err
	}
	if err := c.enter(file, "."); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
