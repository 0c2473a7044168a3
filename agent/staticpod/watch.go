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

	"keelson/internal/wake"
)

const (
	watched = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB |
		unix.IN_MOVE | unix.IN_DELETE | unix.IN_MOVE_SELF | unix.IN_DELETE_SELF
	// writeTimeout is how long a writer may keep a file open in silence before it is read anyway.
	writeTimeout = 10 * time.Second
)

// A watch tells when manifests change, and which are being written. It uses
// inotify directly, since portable libraries hide the event that says a writer
// has closed a file, and the first half of a manifest is often a valid pod.
type watch struct {
	root    string
	file    *os.File // nil without inotify
	stop    func() bool
	paths   map[int]string // by watch descriptor
	stale   map[int]string // of the last scan, and not yet renewed
	writing map[string]time.Time
	warned  bool
	buffer  [4096]byte
}

// newWatch returns a watch even with an error; that one only keeps time.
func newWatch(ctx context.Context, root string) (*watch, error) {
	w := &watch{root: root, writing: map[string]time.Time{}}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return w, os.NewSyscallError("inotify_init1", err)
	}
	w.file = os.NewFile(uintptr(fd), "inotify")
	w.stop = context.AfterFunc(ctx, func() { _ = w.file.Close() })
	return w, nil
}

func (w *watch) close() {
	if w.file != nil && w.stop() {
		_ = w.file.Close()
	}
}

// control runs do on the descriptor, unless there is none or it has been closed.
func (w *watch) control(do func(fd int)) {
	if w.file == nil {
		return
	}
	if conn, err := w.file.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) { do(int(fd)) })
	}
}

// arm starts a scan. The root's parent is watched too, for a root that is made or replaced later.
func (w *watch) arm() {
	for descriptor := range w.stale {
		w.control(func(fd int) { _, _ = unix.InotifyRmWatch(fd, uint32(descriptor)) }) // gone already if its file is
	}
	w.stale, w.paths = w.paths, map[int]string{}
	w.add(filepath.Dir(w.root))
	w.add(w.root)
}

// add watches what a path leads to, for as long as each scan adds it.
func (w *watch) add(path string) {
	w.control(func(fd int) {
		descriptor, err := unix.InotifyAddWatch(fd, path, watched)
		if err == nil {
			w.paths[descriptor] = path
			delete(w.stale, descriptor)
		} else if !errors.Is(err, fs.ErrNotExist) && !w.warned {
			w.warned = true
			slog.Warn("Cannot watch static pod manifests, so changes show only at each check", "path", path, "err", err)
		}
	})
}

func (w *watch) isBeingWritten(path string) bool {
	if time.Since(w.writing[path]) < writeTimeout {
		return true
	}
	delete(w.writing, path)
	return false
}

// changed takes in the events that are waiting, and reports whether they call for a new scan.
func (w *watch) changed() (changed bool) {
	w.control(func(fd int) {
		for {
			n, err := unix.Read(fd, w.buffer[:])
			if err != nil || n == 0 {
				return
			}
			changed = w.note(w.buffer[:n]) || changed
		}
	})
	return changed
}

// wait returns when it is time for a new scan.
func (w *watch) wait(ctx context.Context, limit time.Duration) {
	deadline := time.Now().Add(limit)
	if w.file != nil && w.file.SetReadDeadline(deadline) == nil {
		for {
			n, err := w.file.Read(w.buffer[:])
			if err != nil {
				break
			}
			if w.note(w.buffer[:n]) {
				return
			}
		}
	}
	wake.Sleep(ctx, time.Until(deadline), nil)
}

// note reads a run of struct inotify_event.
func (w *watch) note(events []byte) (changed bool) {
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
