package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

// An oomControl is the oomCounter of cgroup v1. The kernel signals its eventfd
// when the cgroup or one above it is out of memory, and when it is removed.
type oomControl struct {
	file   string
	signal *os.File
	// rechecks are the reads that follow a signal, up to 3 s apart. The kernel signals
	// before it picks a process to kill, and does not signal again after the kill.
	rechecks wait.Backoff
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
	// Recheck once: a kill may be in progress whose signal came before this subscription.
	c := &oomControl{file: control.Name(), signal: os.NewFile(uintptr(fd), "eventfd"), rechecks: wait.Backoff{Duration: 3 * time.Second, Steps: 1}}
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
	return parseField(text, "oom_kill")
}

func (c *oomControl) wait(ctx context.Context) error {
	var deadline time.Time
	if c.rechecks.Steps > 0 {
		deadline = time.Now().Add(c.rechecks.Step())
	}
	if err := c.signal.SetReadDeadline(deadline); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, c.close)()
	var signals [8]byte
	_, err := c.signal.Read(signals[:])
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil
	}
	c.rechecks = wait.Backoff{Duration: 10 * time.Millisecond, Factor: 4, Steps: 5}
	return err
}

func (c *oomControl) close() { _ = c.signal.Close() }
