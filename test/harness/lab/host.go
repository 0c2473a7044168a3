package lab

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"keelson/test/harness/lab/images"
	"keelson/test/harness/lab/sandbox"
)

// A Host is the hub or a node: a network namespace of the lab that runs commands.
type Host struct {
	Name string
	IP   string

	cluster *Cluster
	home    string
}

func (h *Host) isHub() bool { return h == h.cluster.Hub }

// initPID returns the process that holds the host's namespaces.
func (h *Host) initPID() (int, error) {
	process, alive := sandbox.Load(h.pidFile("init"))
	if !alive {
		return 0, fmt.Errorf("%s of lab %q is not running", h.Name, h.cluster.Name)
	}
	return process.PID, nil
}

// Command prepares a command that runs on the host, with the lab's programs on its PATH. On the hub it
// sees the caller's files, and KUBECONFIG is an administrator's. Cancelling ctx kills its process group.
func (h *Host) Command(ctx context.Context, command ...string) *exec.Cmd {
	pid, err := h.initPID()
	namespaces := "--all"
	if h.isHub() {
		namespaces = "--net"
	}
	cmd := h.commandInCgroups(ctx, sandbox.Leaf, append([]string{"nsenter", namespaces, "--target", strconv.Itoa(pid), "--"}, command...))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	if err != nil {
		cmd.Err = err
	}
	return cmd
}

// commandInCgroups prepares a command that runs in the host's cgroups. Little of the caller's environment is
// passed on, since a proxy that it names cannot be reached from the lab.
func (h *Host) commandInCgroups(ctx context.Context, child string, command []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, h.cluster.labinit(), append([]string{"join", h.home, child}, command...)...)
	cmd.Env = []string{
		"PATH=" + strings.Join(append(h.cluster.runtimePath(), h.cluster.Cache.Path()...), ":") + ":" + strings.TrimPrefix(images.SearchPath, "PATH="),
		"TERM=" + os.Getenv("TERM"),
	}
	if h.isHub() {
		// Nothing in the hub is measured, so it may trade memory for the processor time that the nodes need.
		cmd.Env = append(cmd.Env, "HOME="+h.home, "TMPDIR="+h.home, "KUBECONFIG="+h.cluster.AdminKubeconfig(), "GOGC=250")
	} else {
		cmd.Env = append(cmd.Env, "HOME=/tmp")
	}
	return cmd
}

// Run runs a command on the host and returns its standard output. An error carries its standard error.
func (h *Host) Run(ctx context.Context, command ...string) (string, error) {
	return h.RunWithInput(ctx, "", command...)
}

// RunWithInput is Run with text on standard input.
func (h *Host) RunWithInput(ctx context.Context, input string, command ...string) (string, error) {
	cmd := h.Command(ctx, command...)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s on %s: %w: %s", strings.Join(command, " "), h.Name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), err
}

// InNetwork calls f on a thread in the host's network namespace. Sockets that f itself opens stay there.
func (h *Host) InNetwork(f func() error) error {
	pid, err := h.initPID()
	if err != nil {
		return err
	}
	there, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return err
	}
	defer func() { _ = there.Close() }()
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // if the thread cannot return to its namespace, it ends with this goroutine
		here, err := os.Open("/proc/thread-self/ns/net")
		if err != nil {
			result <- err
			return
		}
		defer func() { _ = here.Close() }()
		if err = unix.Setns(int(there.Fd()), unix.CLONE_NEWNET); err == nil {
			err = f()
		}
		if unix.Setns(int(here.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// Dial connects from the host. The address must be numeric: a look-up would run on other threads, outside the lab.
func (h *Host) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, fmt.Errorf("dial %s from %s: want an IP address and port", address, h.Name)
	}
	err = h.InNetwork(func() error {
		conn, err = (&net.Dialer{Timeout: 30 * time.Second}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// HTTP returns a client that makes a new connection from the host for each request. config may be nil.
func (h *Host) HTTP(config *tls.Config) *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: h.Dial, TLSClientConfig: config, DisableKeepAlives: true}}
}

// ip runs ip commands in the host's network namespace.
func (h *Host) ip(ctx context.Context, commands ...string) error {
	_, err := h.RunWithInput(ctx, strings.Join(commands, "\n")+"\n", "ip", "-batch", "-")
	return err
}

func (h *Host) pidFile(daemon string) string { return filepath.Join(h.home, daemon+".pid") }

// LogFile returns where, on the caller's side, one of the host's daemons logs.
func (h *Host) LogFile(daemon string) string { return filepath.Join(h.home, "var/log", daemon+".log") }
