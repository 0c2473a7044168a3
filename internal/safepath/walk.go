package safepath

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A Visitor is given a pinned file, which may be a link, and its attributes.
// The file's Name is its name in its folder; Path gives the rest.
type Visitor func(file *os.File, info fs.FileInfo) error

// Walk visits everything beneath a folder, at any depth, and the folder itself
// last. It follows no link beneath the root, and skips mounts. What is moved
// meanwhile may be missed, or visited twice.
func Walk(ctx context.Context, path string, visit Visitor) error {
	root, err := Pin(path)
	if err != nil {
		return err
	}
	c, err := newCursor(root, ".")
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

// visitEntry visits a name in the current folder, and enters it if it is a folder.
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
