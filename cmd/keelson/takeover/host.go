package takeover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"keelson/network/proxy"
)

const (
	// proxyFile holds the proxy half's configuration. While it exists, Keelson may have rules in the kernel.
	proxyFile = "/etc/keelson/kube-proxy.yaml"
	// spareFile is a copy of the program, for the way back if the program itself is removed.
	spareFile = "/var/lib/keelson/keelson"
	// callTimeout bounds one request, and unitTimeout a restart, for which systemd allows 90 s each way.
	callTimeout = 10 * time.Second
	unitTimeout = 4 * time.Minute
)

// A host is the machine, as far as the commands change it.
type host struct {
	// program is this binary.
	program                        string
	proc, dropIn, proxyFile, spare string
	systemctl                      func(ctx context.Context, args ...string) (string, error)
	removeRules                    func(context.Context) error
	// steady is how long an agent must stay healthy to be believed.
	steady time.Duration
}

func realHost() (host, error) {
	program, err := os.Executable()
	return host{
		program: program, proc: "/proc", dropIn: dropInFile, proxyFile: proxyFile, spare: spareFile, systemctl: systemctl,
		removeRules: proxy.RemoveRules, steady: 5 * time.Second,
	}, err
}

func systemctl(ctx context.Context, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, unitTimeout)
	defer cancel()
	var complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, "systemctl", args...)
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(complaint.Bytes()))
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

// findKubelet looks for one that systemd does not know. It must be root's, and not a container's.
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

// fetch gets a page from one of this node's own ports, past any HTTP proxy.
func fetch(ctx context.Context, address string, port int, path string) (string, error) {
	if ip := net.ParseIP(address); ip.IsUnspecified() {
		address = "localhost"
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	url := "http://" + net.JoinHostPort(address, strconv.Itoa(port)) + path
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	reply, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return "", fmt.Errorf("%s: %w", url, err)
	}
	defer func() { _ = reply.Body.Close() }()
	body, err := io.ReadAll(io.LimitReader(reply.Body, 16*maxFileSize))
	if err == nil && reply.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %.200q", url, reply.Status, body)
	}
	return string(body), err
}
