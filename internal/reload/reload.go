// Package reload caches a value that is loaded from credential files, and reloads it when one of them changes. It calls
// stat on each file at each use, and does no work in the background.
package reload

import (
	"io/fs"
	"log/slog"
	"os"
	"sync/atomic"

	"keelson/internal/textfile"
)

// maxSize is the size limit of a kubeconfig, token, certificate, key or CA bundle.
const maxSize = 4 << 20

// Files reads files and records their metadata, to detect later changes. The zero value is ready for use.
type Files struct{ seen []file }

type file struct {
	path string
	// info is nil if stat failed.
	info fs.FileInfo
}

// Read returns a file's contents. A missing file is recorded too, so that its creation counts as a change.
func (f *Files) Read(path string) ([]byte, error) {
	info, _ := os.Stat(path) // Reading reports the error.
	f.seen = append(f.seen, file{path, info})
	return textfile.Read(path, maxSize)
}

// changed returns the first file that has changed since it was read.
func (f *Files) changed() (path string, found bool) {
	for _, was := range f.seen {
		if now, _ := os.Stat(was.path); !same(was.info, now) {
			return was.path, true
		}
	}
	return "", false
}

func same(a, b fs.FileInfo) bool {
	if a == nil || b == nil {
		return a == nil && b == nil
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// A Value caches the result of Load until one of the files that Load read changes.
type Value[T any] struct {
	// Load must read through the Files that it is given.
	Load func(*Files) (T, error)
	// Retire, if set, is called with each value that has been replaced.
	Retire func(T)

	latest atomic.Pointer[loaded[T]]
}

type loaded[T any] struct {
	files Files
	value T
	// err is set while no value has ever loaded.
	err error
}

// Get returns the last value that loaded successfully, and fails only if none ever has. So files that are broken, or
// only half replaced, leave the old value in use.
func (v *Value[T]) Get() (T, error) {
	for {
		last := v.latest.Load()
		var path string
		if last != nil {
			var changed bool
			if path, changed = last.files.changed(); !changed && last.err == nil {
				return last.value, nil
			}
		}
		next := &loaded[T]{}
		value, err := v.Load(&next.files)
		next.value, next.err = value, err
		hadValue := last != nil && last.err == nil
		if err != nil && hadValue {
			next.value, next.err = last.value, nil
		}
		if !v.latest.CompareAndSwap(last, next) {
			continue
		}
		switch {
		case hadValue && err != nil:
			slog.Warn("Keeping the credentials in use, as their replacement does not load", "err", err)
		case hadValue:
			slog.Info("Loaded replaced credentials", "path", path)
			if v.Retire != nil {
				v.Retire(last.value)
			}
		}
		return next.value, next.err
	}
}
