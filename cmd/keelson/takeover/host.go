package takeover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"keelson/internal/atomicfile"
	"keelson/network/pod/policy"
	"keelson/network/proxy"
)

const (
	// callTimeout bounds one request, and unitTimeout a restart, for which systemd allows 90 s each way.
	callTimeout = 10 * time.Second
	unitTimeout = 4 * time.Minute
)

// A host holds the paths and operations through which the commands change the machine. Tests replace them.
type host struct {
	// program is this binary. backup is a copy, which uninstalls Keelson if the program itself is removed.
	program, backup string
	// proxyFile holds the proxy half's configuration. While it exists, Keelson may have rules in the kernel.
	proxyFile    string
	proc, dropIn string
	systemctl    func(ctx context.Context, args ...string) (string, error)
	removeRules  func(context.Context) error
	// removePolicies removes the table of network policies, which would keep stock's new pods closed.
	removePolicies func(context.Context) error
	// minHealthy is how long an agent must stay healthy for its start to count as a success.
	minHealthy time.Duration
}

func realHost() (host, error) {
	program, err := os.Executable()
	return host{
		program: program, backup: "/var/lib/keelson/keelson", proxyFile: "/etc/keelson/kube-proxy.yaml", proc: "/proc", dropIn: dropInFile,
		systemctl: systemctl, removeRules: proxy.RemoveRules, removePolicies: policy.Remove, minHealthy: 5 * time.Second,
	}, err
}

func systemctl(ctx context.Context, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, unitTimeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "systemctl", args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}

func (h host) unit(ctx context.Context) (*unit, error) {
	text, err := h.systemctl(ctx, "cat", unitName)
	if err != nil {
		return nil, err
	}
	return parseUnit(text)
}

// A process is a running agent. The zero value is none.
type process struct {
	pid, program string
	args         []string
}

func (h host) process(pid string) process {
	text, err := os.ReadFile(filepath.Join(h.proc, pid, "cmdline"))
	if err != nil || len(text) == 0 {
		return process{}
	}
	line := strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
	return process{pid, line[0], line[1:]}
}

// mainProcess returns what the unit runs now.
func (h host) mainProcess(ctx context.Context) process {
	pid, err := h.systemctl(ctx, "show", "--property=MainPID", "--value", unitName)
	if pid = strings.TrimSpace(pid); err != nil || pid == "" {
		return process{}
	}
	return h.process(pid)
}

// findKubelet looks for a kubelet that systemd does not run. It must run as root, in this PID namespace.
func (h host) findKubelet() process {
	ours, _ := os.Readlink(filepath.Join(h.proc, "self/ns/pid"))
	entries, _ := os.ReadDir(h.proc) // with no list, none is found
	for _, entry := range entries {
		p := h.process(entry.Name())
		if filepath.Base(p.program) != "kubelet" {
			continue
		}
		theirs, _ := os.Readlink(filepath.Join(h.proc, p.pid, "ns/pid"))
		status, _ := os.ReadFile(filepath.Join(h.proc, p.pid, "status"))
		if theirs == ours && bytes.Contains(status, []byte("\nUid:\t0\t")) {
			return p
		}
	}
	return process{}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, os.ErrNotExist)
}

func write(path, text string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(path, []byte(text), 0o644)
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

func (h host) writeBackup(context.Context) error {
	program, err := os.ReadFile(filepath.Join(h.proc, "self/exe"))
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(h.backup), 0o755)); err != nil {
		return err
	}
	return atomicfile.Write(h.backup, program, 0o755)
}

func (h host) reload(ctx context.Context) error {
	_, err := h.systemctl(ctx, "daemon-reload")
	return err
}

func (h host) restart(ctx context.Context) error {
	if err := h.reload(ctx); err != nil {
		return err
	}
	// An agent in a crash loop may have hit the unit's start limit. An error here means that there is nothing to reset.
	_, _ = h.systemctl(ctx, "reset-failed", unitName)
	_, err := h.systemctl(ctx, "restart", unitName)
	return err
}
