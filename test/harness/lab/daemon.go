package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"keelson/test/harness/lab/sandbox"
)

// waitTimeout bounds each wait. It is long because the machine may be busy.
const waitTimeout = 4 * time.Minute

// create makes the host's cgroups and namespaces, and starts the process that holds them.
func (h *Host) create(namespaces uintptr, command ...string) error {
	if err := os.MkdirAll(filepath.Dir(h.LogFile("init")), 0o755); err != nil {
		return err
	}
	if err := sandbox.CreateCgroups(h.home); err != nil {
		return err
	}
	child := "." // a node's cgroup namespace starts here, and then it moves down to the leaf
	if h.isHub() {
		child = sandbox.Leaf
	}
	cmd := h.commandInCgroups(context.Background(), child, command)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: namespaces}
	said, err := h.launch("init", cmd)
	if errors.Is(err, syscall.EPERM) {
		return errors.New("the lab needs the right to create namespaces (CAP_SYS_ADMIN)")
	}
	if err != nil {
		return err
	}
	if said != "ready" {
		return fmt.Errorf("create %s: %s", h.Name, h.logTail("init"))
	}
	return h.remember("init", cmd.Process.Pid)
}

// launch starts cmd with a pipe as its last file, and returns what it writes there before closing it.
func (h *Host) launch(daemon string, cmd *exec.Cmd) (string, error) {
	log, err := os.OpenFile(h.LogFile(daemon), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return "", err
	}
	defer func() { _ = log.Close() }()
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer func() { _ = readEnd.Close() }()
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = "/", log, log, append(cmd.ExtraFiles, writeEnd)
	if err := errors.Join(cmd.Start(), writeEnd.Close(), readEnd.SetDeadline(time.Now().Add(waitTimeout))); err != nil {
		return "", err
	}
	go func() { _ = cmd.Wait() }()
	said, err := io.ReadAll(readEnd)
	return string(said), err
}

func (h *Host) remember(daemon string, pid int) error {
	process, err := sandbox.Find(pid)
	if err != nil {
		return fmt.Errorf("%s on %s exited at once: %s", daemon, h.Name, h.logTail(daemon))
	}
	return process.Save(h.pidFile(daemon))
}

// StartDaemon runs a command in the background under a name, by which it can be stopped and its log read.
func (h *Host) StartDaemon(ctx context.Context, daemon string, command ...string) error {
	if _, running := h.PID(daemon); running {
		return fmt.Errorf("%s is already running on %s", daemon, h.Name)
	}
	proc, err := os.Open("/proc")
	if err != nil {
		return err
	}
	defer func() { _ = proc.Close() }()
	cmd := h.Command(context.WithoutCancel(ctx), append([]string{"setsid", "--fork", h.cluster.labinit(), "daemon"}, command...)...)
	cmd.ExtraFiles = []*os.File{proc}
	said, err := h.launch(daemon, cmd)
	if err != nil {
		return err
	}
	pid, err := strconv.Atoi(said)
	if err != nil {
		return fmt.Errorf("start %s on %s: %s", daemon, h.Name, h.logTail(daemon))
	}
	return h.remember(daemon, pid)
}

// PID returns a daemon's process ID as the caller sees it, and whether it runs.
func (h *Host) PID(daemon string) (int, bool) {
	process, alive := sandbox.Load(h.pidFile(daemon))
	return process.PID, alive
}

// StopDaemon signals a daemon, if it runs, and waits until it has gone.
func (h *Host) StopDaemon(ctx context.Context, daemon string, signal syscall.Signal) error {
	process, alive := sandbox.Load(h.pidFile(daemon))
	if !alive {
		return nil
	}
	if err := syscall.Kill(process.PID, signal); err != nil && !errors.Is(err, syscall.ESRCH) {
		return err
	}
	return h.await(ctx, daemon+" to stop", nil, func(context.Context) error {
		if process.Alive() {
			return fmt.Errorf("still running after %s", signal)
		}
		return nil
	})
}

// await retries check until it passes. It gives up at once if one of the daemons exits.
func (h *Host) await(ctx context.Context, what string, daemons []string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for pause := 10 * time.Millisecond; ; pause = min(pause*5/4, 200*time.Millisecond) {
		err := check(ctx)
		if err == nil {
			return nil
		}
		for _, daemon := range daemons {
			if _, running := h.PID(daemon); !running {
				return fmt.Errorf("%s on %s has exited: %s", daemon, h.Name, h.logTail(daemon))
			}
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			for _, daemon := range daemons {
				if errors.Is(ctx.Err(), context.DeadlineExceeded) {
					err = fmt.Errorf("%w\nthe log of %s ends: %s", err, daemon, h.logTail(daemon))
				}
			}
			return fmt.Errorf("wait on %s for %s: %w: %w", h.Name, what, ctx.Err(), err)
		}
	}
}

func (h *Host) logTail(daemon string) []byte {
	log, _ := os.ReadFile(h.LogFile(daemon))
	lines := bytes.SplitAfter(bytes.TrimSpace(log), []byte("\n"))
	return bytes.Join(lines[max(0, len(lines)-15):], nil)
}

// SaveLogs copies the log of every daemon into dir, as <host>-<daemon>.log.
func (c *Cluster) SaveLogs(dir string) error {
	hosts := []*Host{c.Hub}
	for _, node := range c.Nodes {
		hosts = append(hosts, &node.Host)
	}
	err := os.MkdirAll(dir, 0o755)
	for _, h := range hosts {
		logs, _ := filepath.Glob(h.LogFile("*"))
		for _, log := range logs {
			text, readErr := os.ReadFile(log)
			err = errors.Join(err, readErr, os.WriteFile(filepath.Join(dir, h.Name+"-"+filepath.Base(log)), text, 0o644))
		}
	}
	return err
}
