package server

import (
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"
)

// A reloaded is a value read from files, and read again when it is asked for
// after they changed. That costs a stat for each use and nothing in between.
type reloaded[T any] struct {
	paths  []string
	load   func() (T, error)
	latest atomic.Pointer[reading[T]]
}

type reading[T any] struct {
	value T
	// files is nil for a path that could not be reached.
	files []fs.FileInfo
}

func newReloaded[T any](load func() (T, error), paths ...string) (*reloaded[T], error) {
	r := &reloaded[T]{paths: paths, load: load}
	files := r.stat()
	value, err := load()
	if err != nil {
		return nil, err
	}
	r.latest.Store(&reading[T]{value, files})
	return r, nil
}

// get returns the last value that loaded. Files that are broken, or only half replaced, change nothing.
func (r *reloaded[T]) get() T {
	last, files := r.latest.Load(), r.stat()
	if slices.EqualFunc(last.files, files, unchanged) {
		return last.value
	}
	value, err := r.load()
	if err != nil {
		slog.Warn("Keeping the certificates in use, as their replacement does not load", "err", err)
		value = last.value
	} else {
		slog.Info("Loaded replaced certificates", "path", r.paths[0])
	}
	r.latest.CompareAndSwap(last, &reading[T]{value, files})
	return value
}

func (r *reloaded[T]) stat() []fs.FileInfo {
	files := make([]fs.FileInfo, len(r.paths))
	for i, path := range r.paths {
		files[i], _ = os.Stat(path) // Loading reports the error.
	}
	return files
}

func unchanged(a, b fs.FileInfo) bool {
	if a == nil || b == nil {
		return a == nil && b == nil
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}
