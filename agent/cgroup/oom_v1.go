package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// The kernel signals before it picks a victim, and says nothing when it has
// killed one. So each signal is followed by a few looks, ever further apart.
const (
	firstLook = 10 * time.Millisecond
	lastLook  = 3 * time.Second
)

// An oomControl is the oomCounter of cgroup v1. The kernel signals its eventfd
// when the cgroup or one above it is out of memory, and when it is removed.
type oomControl struct {
	file   string
	signal *os.File
	look   time.Duration // until the next look without a signal
}

func openOOMControl(dir string) (oomCounter, error) {
	control, err := os.Open(filepath.Join(dir, "memory.oom_control"))
	if err != nil {
		return nil, err
	}
	defer func() { _ = control.Close() }()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("make an eventfd: %w", err)
	}
	// A kill may be under way whose signal came before the subscription.
	c := &oomControl{file: control.Name(), signal: os.NewFile(uintptr(fd), "eventfd"), look: lastLook}
	if err := (cgroupFS{}).Write(filepath.Join(dir, "cgroup.event_control"), fmt.Sprint(fd, control.Fd())); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *oomControl) kills() (int64, error) {
	text, err := os.ReadFile(c.file)
	if err != nil {
		return 0, err
	}
	return field(text, "oom_kill")
}

func (c *oomControl) wait(ctx context.Context) error {
	var deadline time.Time
	if c.look <= lastLook {
		deadline = time.Now().Add(c.look)
	}
	if err := c.signal.SetReadDeadline(deadline); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, c.close)()
	var signals [8]byte
	_, err := c.signal.Read(signals[:])
	if errors.Is(err, os.ErrDeadlineExceeded) {
		c.look *= 4
		return nil
	}
	c.look = firstLook
	return err
}

func (c *oomControl) close() { _ = c.signal.Close() }
