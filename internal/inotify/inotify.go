// Package inotify owns one-shot inotify watches on directories.
package inotify

import (
	"encoding/binary"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// A Watcher reports the next change in each directory that it is given, by the caller's key.
// Each watch fires once, so a burst of changes costs one event. All watches share one inotify
// instance, because the kernel allows a user few. Before Open and after Close it watches nothing.
type Watcher[K comparable] struct {
	// MaxWatches limits the number of watched directories. Zero is no limit.
	MaxWatches int

	file    *os.File
	reading sync.WaitGroup

	mu sync.Mutex
	fd int
	// keys holds the keys by watch descriptor. It is nil unless fd is open.
	keys map[int][]K
}

// Open starts to call changed, which must not block, with the keys of each watch that fires.
func (w *Watcher[K]) Open(changed func(K)) error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("inotify_init1", err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.fd, w.file, w.keys = fd, os.NewFile(uintptr(fd), "inotify"), map[int][]K{}
	w.reading.Go(func() { w.read(changed) })
	return nil
}

// Close ends all watches and waits for the last call of changed. It is safe after a failed Open.
func (w *Watcher[K]) Close() {
	w.mu.Lock()
	w.keys = nil
	w.mu.Unlock()
	_ = w.file.Close()
	w.reading.Wait()
}

// Watch arranges for key to be reported at the next of events (unix.IN_*) in dir, or when dir itself
// is moved or removed. If it fails, the caller must poll.
// Calling cancel, which is never nil, is optional and withdraws the key.
func (w *Watcher[K]) Watch(dir string, events uint32, key K) (cancel func(), err error) {
	const always = unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONESHOT | unix.IN_ONLYDIR | unix.IN_DONT_FOLLOW
	// The lock spans the system call, or the event could be read before its key is stored.
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.keys == nil {
		return func() {}, os.ErrClosed
	}
	watch, err := unix.InotifyAddWatch(w.fd, dir, events|always)
	if err != nil {
		return func() {}, err
	}
	keys, known := w.keys[watch]
	if !known && w.MaxWatches > 0 && len(w.keys) >= w.MaxWatches {
		_, _ = unix.InotifyRmWatch(w.fd, uint32(watch)) // It fails if the watch has fired already.
		return func() {}, unix.ENOSPC
	}
	if !slices.Contains(keys, key) {
		w.keys[watch] = append(keys, key)
	}
	// The kernel's watch stays in place until it fires, at the latest when its directory is removed.
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if i := slices.Index(w.keys[watch], key); i >= 0 {
			w.keys[watch] = slices.Delete(w.keys[watch], i, i+1)
		}
	}, nil
}

func (w *Watcher[K]) read(changed func(K)) {
	buffer := make([]byte, 4096)
	for {
		size, err := w.file.Read(buffer)
		if err != nil {
			return
		}
		// An event is its watch descriptor, mask, cookie and name length, then the name.
		for b := buffer[:size]; len(b) > 0; b = b[unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(b[12:]):] {
			watch, mask := int32(binary.NativeEndian.Uint32(b)), binary.NativeEndian.Uint32(b[4:])
			for _, key := range w.take(int(watch), mask&unix.IN_Q_OVERFLOW != 0) {
				changed(key)
			}
		}
	}
}

// take removes and returns the keys of a watch that has fired.
// After the event queue has overflowed any watch may have, so it takes them all.
func (w *Watcher[K]) take(watch int, overflow bool) []K {
	w.mu.Lock()
	defer w.mu.Unlock()
	keys := w.keys[watch]
	delete(w.keys, watch)
	if overflow {
		for _, more := range w.keys {
			keys = append(keys, more...)
		}
		clear(w.keys)
	}
	return keys
}
