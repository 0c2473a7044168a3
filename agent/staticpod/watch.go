package staticpod

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/wake"
)

const (
	watchedEvents = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB |
		unix.IN_MOVE | unix.IN_DELETE | unix.IN_MOVE_SELF | unix.IN_DELETE_SELF
	// writeTimeout is how long a file may stay open without a write before it is read anyway.
	writeTimeout = 10 * time.Second
)

// A watcher reports when manifests change, and which are being written. It uses inotify directly because portable
// libraries hide IN_CLOSE_WRITE, and the first half of a manifest is often a valid pod.
type watcher struct {
	root    string
	file    *os.File // nil without inotify
	stop    func() bool
	paths   map[int]string // by watch descriptor
	stale   map[int]string // from the previous scan, and not added again yet
	writing map[string]time.Time
	// unlinked has the paths that were deleted, not renamed, and that the source has yet to deal with.
	unlinked sets.Set[string]
	warned   bool
	buffer   [4096]byte
}

// newWatcher returns a usable watcher even with an error. That one reports no events, and wait only sleeps.
func newWatcher(ctx context.Context, root string) (*watcher, error) {
	w := &watcher{root: root, writing: map[string]time.Time{}, unlinked: sets.New[string]()}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return w, os.NewSyscallError("inotify_init1", err)
	}
	w.file = os.NewFile(uintptr(fd), "inotify")
	w.stop = context.AfterFunc(ctx, func() { _ = w.file.Close() })
	return w, nil
}

func (w *watcher) close() {
	if w.file != nil && w.stop() {
		_ = w.file.Close()
	}
}

// control runs do on the descriptor, unless there is none or it has been closed.
func (w *watcher) control(do func(fd int)) {
	if w.file == nil {
		return
	}
	if conn, err := w.file.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) { do(int(fd)) })
	}
}

// beginScan removes the watches that the last scan did not add again, and watches the root. It also watches the root's
// parent, in case the root is created or replaced later.
func (w *watcher) beginScan() {
	for descriptor := range w.stale {
		w.control(func(fd int) { _, _ = unix.InotifyRmWatch(fd, uint32(descriptor)) }) // It fails if the file has been removed.
	}
	w.stale, w.paths = w.paths, map[int]string{}
	w.add(filepath.Dir(w.root))
	w.add(w.root)
}

// add watches a path, following symlinks. Each scan must add it again, or the watch is removed.
func (w *watcher) add(path string) {
	w.control(func(fd int) {
		descriptor, err := unix.InotifyAddWatch(fd, path, watchedEvents)
		if err == nil {
			w.paths[descriptor] = path
			delete(w.stale, descriptor)
		} else if !errors.Is(err, fs.ErrNotExist) && !w.warned {
			w.warned = true
			slog.Warn("Cannot watch static pod manifests, so changes show only at each check", "path", path, "err", err)
		}
	})
}

func (w *watcher) isBeingWritten(path string) bool {
	if time.Since(w.writing[path]) < writeTimeout {
		return true
	}
	delete(w.writing, path)
	return false
}

// changed reads the pending events, and reports whether they require a new scan.
func (w *watcher) changed() (changed bool) {
	w.control(func(fd int) {
		for {
			n, err := unix.Read(fd, w.buffer[:])
			if err != nil || n == 0 {
				return
			}
			changed = w.handleEvents(w.buffer[:n]) || changed
		}
	})
	return changed
}

// wait blocks until an event requires a new scan, or limit has passed.
func (w *watcher) wait(ctx context.Context, limit time.Duration) {
	deadline := time.Now().Add(limit)
	if w.file != nil && w.file.SetReadDeadline(deadline) == nil {
		for {
			n, err := w.file.Read(w.buffer[:])
			if err != nil {
				break
			}
			if w.handleEvents(w.buffer[:n]) {
				return
			}
		}
	}
	wake.Sleep(ctx, time.Until(deadline), nil)
}

// handleEvents parses a sequence of struct inotify_event, and reports whether they require a new scan.
func (w *watcher) handleEvents(events []byte) (changed bool) {
	for len(events) >= unix.SizeofInotifyEvent {
		descriptor, mask := int(int32(binary.NativeEndian.Uint32(events))), binary.NativeEndian.Uint32(events[4:])
		end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(events[12:]))
		name := strings.TrimRight(string(events[unix.SizeofInotifyEvent:end]), "\x00")
		events = events[end:]

		parent, known := w.paths[descriptor]
		path := filepath.Join(parent, name)
		switch {
		case mask&unix.IN_Q_OVERFLOW != 0:
			clear(w.writing)
			changed = true
		case !known, path != w.root && (filepath.Dir(path) != w.root || isIgnored(name)):
		case mask&unix.IN_MODIFY != 0, mask&unix.IN_CREATE != 0 && isEmptyFile(path):
			w.writing[path] = time.Now()
		case mask&unix.IN_ATTRIB != 0:
			changed = true
		default:
			if mask&unix.IN_DELETE != 0 {
				w.unlinked.Insert(path)
			}
			delete(w.writing, path)
			changed = true
		}
	}
	return changed
}

func isEmptyFile(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode().IsRegular() && info.Size() == 0
}
