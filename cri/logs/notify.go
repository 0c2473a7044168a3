package logs

import (
	"context"
	"encoding/binary"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// A notifier tells of the next change in a log's folder. Its watches fire once,
// so a container that logs at full speed causes no flood of events, and they
// share one inotify instance, of which the kernel allows a user few.
type notifier struct {
	mu sync.Mutex
	// waiters holds the callbacks by watch descriptor. It is nil unless run has inotify open.
	waiters map[int]map[*func()]struct{}
	fd      int
}

// run delivers changes until ctx ends. If inotify fails, callers fall back on their timers.
func (n *notifier) run(ctx context.Context) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		slog.Warn("Cannot use inotify; container logs will be polled", "err", err)
		return
	}
	n.mu.Lock()
	n.fd, n.waiters = fd, map[int]map[*func()]struct{}{}
	n.mu.Unlock()
	file := os.NewFile(uintptr(fd), "inotify")
	closeFile := func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.waiters = nil
		_ = file.Close()
	}
	defer closeFile()
	defer context.AfterFunc(ctx, closeFile)()

	buffer := make([]byte, 4096)
	for {
		size, err := file.Read(buffer)
		if err != nil {
			return
		}
		// An event is its watch, mask, cookie and name length, then the name.
		for b := buffer[:size]; len(b) > 0; b = b[unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(b[12:]):] {
			n.fire(int(int32(binary.NativeEndian.Uint32(b))))
		}
	}
}

func (n *notifier) fire(watch int) {
	n.mu.Lock()
	waiters := n.waiters[watch]
	delete(n.waiters, watch)
	n.mu.Unlock()
	for changed := range waiters {
		(*changed)()
	}
}

// once calls changed at the next change beside logPath, unless cancel is called
// first. It reports whether it could arrange that; cancel is never nil.
func (n *notifier) once(logPath string, changed func()) (cancel func(), ok bool) {
	return n.watch(filepath.Dir(logPath), unix.IN_MODIFY|unix.IN_CREATE|unix.IN_DELETE|unix.IN_MOVE|unix.IN_CLOSE_WRITE, changed)
}

// watch is once for some events in any folder. It also fires when the folder itself goes.
func (n *notifier) watch(dir string, events uint32, changed func()) (cancel func(), ok bool) {
	const always = unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONESHOT | unix.IN_ONLYDIR | unix.IN_DONT_FOLLOW
	// The lock spans the system call, or the event could come before its waiter is known.
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.waiters == nil {
		return func() {}, false
	}
	watch, err := unix.InotifyAddWatch(n.fd, dir, events|always)
	if err != nil {
		return func() {}, false
	}
	if n.waiters[watch] == nil {
		n.waiters[watch] = map[*func()]struct{}{}
	}
	n.waiters[watch][&changed] = struct{}{}
	// The watch itself stays until it fires, at the latest when its folder is removed.
	return func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.waiters[watch], &changed)
	}, true
}
