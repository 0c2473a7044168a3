// Package notify owns the kernel's news of changes to folders and to the mount table.
package notify

import (
	"encoding/binary"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// maxWatches leaves half of the least that kernels allow a user to the node's other programs.
const maxWatches = 4096

// A Watcher tells of the next change in each folder that it is given. A watch fires once,
// so that removing many files makes one event. A nil Watcher watches nothing.
type Watcher[K comparable] struct {
	events, mounts *os.File
	changed        func(K)
	running        sync.WaitGroup

	mu sync.Mutex
	// waiters has the keys of each watch descriptor.
	waiters map[int][]K
}

// Open starts a watcher, which must be closed. Neither function may block.
func Open[K comparable](changed func(K), mountsChanged func()) (*Watcher[K], error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init1", err)
	}
	w := &Watcher[K]{events: os.NewFile(uintptr(fd), "inotify"), changed: changed, waiters: map[int][]K{}}
	if w.mounts, err = os.Open("/proc/self/mountinfo"); err != nil {
		_ = w.events.Close()
		return nil, err
	}
	w.running.Go(w.read)
	w.running.Go(func() {
		// The file is always readable, but Go's poller is edge-triggered, and each change of the table is an edge.
		if conn, err := w.mounts.SyscallConn(); err == nil {
			_ = conn.Read(func(uintptr) bool { mountsChanged(); return false }) // until it is closed
		}
	})
	return w, nil
}

// Close ends all watches. It must not overlap Once.
func (w *Watcher[K]) Close() {
	if w != nil {
		_, _ = w.events.Close(), w.mounts.Close()
		w.running.Wait()
	}
}

// Once has the key reported at the next change in a folder, and returns whether it could arrange that.
func (w *Watcher[K]) Once(dir string, key K) (watched bool) {
	const mask = unix.IN_DELETE | unix.IN_MOVE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_MOVE_SELF |
		unix.IN_ONESHOT | unix.IN_ONLYDIR | unix.IN_DONT_FOLLOW
	if w == nil {
		return false
	}
	conn, err := w.events.SyscallConn()
	if err != nil {
		return false
	}
	// The lock spans the system call, or the event could come before its key is known.
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = conn.Control(func(fd uintptr) { // it fails only once closed
		watch, err := unix.InotifyAddWatch(int(fd), dir, mask)
		switch keys := w.waiters[watch]; {
		case err != nil:
		case keys == nil && len(w.waiters) >= maxWatches:
			_, _ = unix.InotifyRmWatch(int(fd), uint32(watch)) // unless it has fired already
		case slices.Contains(keys, key):
			watched = true
		default:
			w.waiters[watch], watched = append(keys, key), true
		}
	})
	return watched
}

func (w *Watcher[K]) read() {
	buffer := make([]byte, 4096)
	for {
		size, err := w.events.Read(buffer)
		if err != nil {
			return
		}
		// An event is its watch, mask, cookie and name length, then the name.
		for b := buffer[:size]; len(b) > 0; b = b[unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(b[12:]):] {
			for _, key := range w.take(int(int32(binary.NativeEndian.Uint32(b))), binary.NativeEndian.Uint32(b[4:])&unix.IN_Q_OVERFLOW != 0) {
				w.changed(key)
			}
		}
	}
}

// take returns the keys of a watch that has fired. After an overflow, any may have.
func (w *Watcher[K]) take(watch int, overflow bool) []K {
	w.mu.Lock()
	defer w.mu.Unlock()
	keys := w.waiters[watch]
	delete(w.waiters, watch)
	if overflow {
		for _, more := range w.waiters {
			keys = append(keys, more...)
		}
		clear(w.waiters)
	}
	return keys
}
