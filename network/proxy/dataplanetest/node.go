// Package dataplanetest has the tests that every Service back end must pass. They send real
// packets among network namespaces that they create, and never touch the host's.
package dataplanetest

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

const nodeVariable = "KEELSON_TEST_NODE"

// InNode runs the calling test again in a process with network and mount
// namespaces of its own, so that all its threads and programs are on the test's
// node. It returns true in that process. In the first it returns false once the
// other has ended, and the test must then return.
func InNode(t *testing.T) bool {
	t.Helper()
	if os.Getenv(nodeVariable) == t.Name() {
		if links, err := net.Interfaces(); err != nil || len(links) == 0 || links[0].Flags&net.FlagUp != 0 {
			t.Fatalf("%s is set, but this network namespace is not a new one", nodeVariable)
		}
		Run(t, "", "ip", "link", "set", "lo", "up")
		return true
	}
	if os.Geteuid() != 0 {
		t.Skip("needs root, to create network namespaces")
	}
	program, err := os.Executable()
	must(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), program, "-test.v", "-test.run="+pattern)
	cmd.Env = append(os.Environ(), nodeVariable+"="+t.Name(), "XTABLES_LOCKFILE="+filepath.Join(t.TempDir(), "xtables.lock"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	output, err := cmd.CombinedOutput()
	// The prefix keeps tools from reading the child process's results as this one's.
	quoted := "\n| " + strings.ReplaceAll(strings.TrimSpace(string(output)), "\n", "\n| ")
	switch {
	case os.IsPermission(err):
		t.Skipf("cannot create namespaces: %v", err)
	case err == nil && bytes.Contains(output, []byte("--- SKIP: "+t.Name()+" (")):
		t.Skip(quoted)
	case err != nil || !bytes.Contains(output, []byte("--- PASS: "+t.Name()+" (")):
		t.Errorf("in its own namespaces: %v%s", err, quoted)
	default:
		t.Log(quoted)
	}
	return false
}

// Run runs a program on the test's node with some input, and returns its output.
// It skips the test if the program is not installed.
func Run(t *testing.T, input, program string, args ...string) string {
	t.Helper()
	requireNode(t)
	if _, err := exec.LookPath(program); err != nil {
		t.Skipf("needs %s", program)
	}
	cmd := exec.CommandContext(t.Context(), program, args...)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %s: %v: %s", program, strings.Join(args, " "), err, &stderr)
	}
	return string(output)
}

func requireNode(t *testing.T) {
	t.Helper()
	if os.Getenv(nodeVariable) == "" {
		t.Fatal("this would change the host's network: call InNode first")
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
