package machine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"keelson/test/harness/vm/debian"
)

// guestPort is where command guest listens in the machine.
const guestPort = 7000

func (m *Machine) call(ctx context.Context, method, route string, query url.Values, input io.Reader) (string, error) {
	request, err := http.NewRequestWithContext(ctx, method, fmt.Sprintf("http://%s:%d/%s?%s", m.IP, guestPort, route, query.Encode()), input)
	if err != nil {
		return "", err
	}
	response, err := m.cluster.Hub.HTTP(nil).Do(request)
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		return "", wrapped.Err // the URL only repeats the command
	} else if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		return "", errors.New(string(bytes.TrimSpace(body)))
	}
	return string(body), err
}

// Run runs a command as root, and returns its standard output. An error carries all that it printed.
// Cancelling ctx kills its process group.
func (m *Machine) Run(ctx context.Context, command ...string) (string, error) {
	return m.RunWithInput(ctx, nil, command...)
}

// RunWithInput is Run with a standard input.
func (m *Machine) RunWithInput(ctx context.Context, input io.Reader, command ...string) (string, error) {
	out, err := m.call(ctx, http.MethodPost, "run", url.Values{"arg": command}, input)
	if err != nil {
		return "", fmt.Errorf("%s on %s: %w", strings.Join(command, " "), m.Name, err)
	}
	return out, nil
}

// Shell runs a script that ends at its first error, and returns its output without the space around it.
func (m *Machine) Shell(ctx context.Context, script string, args ...string) (string, error) {
	out, err := m.Run(ctx, append([]string{"sh", "-ec", script, "sh"}, args...)...)
	return strings.TrimSpace(out), err
}

// ReadFile returns the text of a file in the machine.
func (m *Machine) ReadFile(ctx context.Context, path string) (string, error) {
	return m.call(ctx, http.MethodGet, "file", url.Values{"path": {path}}, nil)
}

// WriteFile replaces a file in the machine in one step, and makes its folder if need be.
func (m *Machine) WriteFile(ctx context.Context, path, text string, mode fs.FileMode) error {
	const script = `mkdir -p "$1" && new=$(mktemp "$1/.XXXXXX") && cat >"$new" && chmod "$3" "$new" && mv -T "$new" "$2"`
	_, err := m.RunWithInput(ctx, strings.NewReader(text), "sh", "-c", script, "sh", filepath.Dir(path), path, fmt.Sprintf("%o", mode.Perm()))
	return err
}

// CopyIn is WriteFile with the content of one of the caller's files.
func (m *Machine) CopyIn(ctx context.Context, from, to string, mode fs.FileMode) error {
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return m.WriteFile(ctx, to, string(content), mode)
}

// Journal returns what journalctl shows with these arguments. The journal covers earlier boots too.
func (m *Machine) Journal(ctx context.Context, args ...string) (string, error) {
	return m.Run(ctx, append([]string{"journalctl", "--no-pager", "--no-hostname", "--quiet", "--output=short-precise"}, args...)...)
}

// Console returns the end of what the machine has written to its console.
func (m *Machine) Console() string {
	text, _ := os.ReadFile(m.consoleFile()) // there is none before the first start
	return debian.Tail(strings.ReplaceAll(string(text), "\r", ""))
}

// SaveJournal copies the whole journal to where Cluster.SaveLogs finds it, beside the console.
func (m *Machine) SaveJournal(ctx context.Context) error {
	text, err := m.Journal(ctx)
	if err != nil {
		return err
	}
	return os.WriteFile(m.cluster.Hub.LogFile(m.Name+"-journal"), []byte(text), 0o644)
}

// Explain describes the machine, and what it has logged recently. What cannot be read is replaced by the reason.
func (m *Machine) Explain(ctx context.Context) string {
	if !m.On() {
		return m.Name + " is off. Its console ends:\n" + m.Console()
	}
	const script = `set +e
show() { echo "--- $*"; "$@" 2>&1; }
log() { show journalctl --no-pager --no-hostname --quiet --output=short-precise "$@" | cut -c1-400; }
show uptime
show free -m
show systemctl --failed --no-legend
show systemctl list-units --all --no-legend --plain 'kubepods*' keelson.service containerd.service
log --dmesg --lines=10
log --unit=systemd-logind --lines=8
log --unit=containerd --lines=15
log --unit=keelson --unit=kubelet --lines=60`
	out, err := m.Shell(ctx, script)
	if err != nil {
		return fmt.Sprintf("%s does not answer: %v\nIts console ends:\n%s", m.Name, errors.Unwrap(err), m.Console())
	}
	return out
}
