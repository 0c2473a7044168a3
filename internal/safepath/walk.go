package safepath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// walkDepth is as deep as a path of the kernel's greatest length can reach.
const walkDepth = unix.PathMax / 2

var errTooDeep = fmt.Errorf("folders are nested more than %d deep", walkDepth)

// A Visitor is given a pinned file, which may be a link, and its attributes.
type Visitor func(file *os.File, info fs.FileInfo) error

// Walk visits everything beneath a folder, each folder after its contents and
// the root last. It follows no link beneath the root, and skips mounts. What lies
// too deep is left out with an error, but hides nothing else.
func Walk(ctx context.Context, path string, visit Visitor) error {
	root, err := Pin(path)
	if err != nil {
		return err
	}
	defer discard(root)
	return walk(ctx, root, 0, visit)
}

func walk(ctx context.Context, file *os.File, depth int, visit Visitor) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		if err = walkEntries(ctx, file, depth+1, visit); err != nil && !errors.Is(err, errTooDeep) {
			return err
		}
	}
	return cmp.Or(visit(file, info), err)
}

func walkEntries(ctx context.Context, pinned *os.File, depth int, visit Visitor) error {
	if depth > walkDepth {
		return errTooDeep
	}
	dir, err := openEntry(pinned, ".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer discard(dir)
	var skipped error
	for ctx.Err() == nil {
		names, err := dir.Readdirnames(batch)
		if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) {
			return skipped
		} else if err != nil {
			return err
		}
		for _, name := range names {
			entry, err := openEntry(dir, name, unix.O_PATH)
			if errors.Is(err, unix.EXDEV) || errors.Is(err, fs.ErrNotExist) {
				continue
			} else if err != nil {
				return err
			}
			err = walk(ctx, entry, depth, visit)
			discard(entry)
			if errors.Is(err, errTooDeep) {
				skipped = err
			} else if err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}
