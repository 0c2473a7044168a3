package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/wake"
)

// minEventInterval limits the cost of a container that sits at its memory limit: other counters
// in memory.events then change a hundred times a second.
const minEventInterval = time.Second

// memoryEvents is the oomCounter of cgroup v2. A control file signals a change with EPOLLPRI,
// which Go's poller does not wait for, so a private epoll instance turns that into readability.
// inotify would work too, but its instances are limited per user.
type memoryEvents struct {
	poll           *os.File
	memory, cgroup int // memory.events and cgroup.events
	lastWake       time.Time
}

func openMemoryEvents(dir string) (oomCounter, error) {
	poll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make an epoll instance: %w", err)
	}
	err = unix.SetNonblock(poll, true)
	memory, memoryErr := subscribe(poll, filepath.Join(dir, "memory.events"))
	cgroup, cgroupErr := subscribe(poll, filepath.Join(dir, "cgroup.events"))
	e := &memoryEvents{poll: os.NewFile(uintptr(poll), "epoll"), memory: memory, cgroup: cgroup}
	if err := errors.Join(err, memoryErr, cgroupErr); err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

// subscribe opens a control file and adds it to an epoll instance. The descriptor is -1 if it did not open.
func subscribe(poll int, file string) (int, error) {
	fd, err := unix.Open(file, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		err = unix.EpollCtl(poll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLPRI})
	}
	if err != nil {
		return fd, fmt.Errorf("subscribe to %s: %w", filepath.Base(file), err)
	}
	return fd, nil
}

func (e *memoryEvents) kills() (int64, error) {
	if populated, err := reread(e.cgroup, "populated"); err != nil {
		return 0, err
	} else if populated == 0 {
		return 0, errEmpty
	}
	return reread(e.memory, "oom_kill")
}

// reread returns a number from an open control file, and so acknowledges the file's last event.
func reread(fd int, key string) (int64, error) {
	var text [512]byte
	n, err := unix.Pread(fd, text[:], 0)
	if err != nil {
		return 0, fmt.Errorf("read %s: %w", key, err)
	}
	return parseField(text[:n], key)
}

func (e *memoryEvents) wait(ctx context.Context) error {
	if !wake.Sleep(ctx, time.Until(e.lastWake.Add(minEventInterval)), nil) {
		return ctx.Err()
	}
	conn, err := e.poll.SyscallConn()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = e.poll.Close() })()
	err = conn.Read(func(fd uintptr) bool {
		var events [1]unix.EpollEvent
		n, err := unix.EpollWait(int(fd), events[:], 0)
		return n > 0 || err != nil // a spurious wake-up does no harm
	})
	e.lastWake = time.Now()
	return err
}

func (e *memoryEvents) close() {
	_ = e.poll.Close()
	_ = unix.Close(e.memory)
	_ = unix.Close(e.cgroup)
}
