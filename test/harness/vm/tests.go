package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"keelson/test/harness/vm/debian"
)

// The machine is there for tests that skip elsewhere, so a skip counts as a failure.
const prologue = `stty -F /dev/ttyS1 -onlcr
echo "Linux $(uname -r), $(systemctl --version | head -n 1), $(stat -f -c %T /sys/fs/cgroup)"
verdict=pass
modprobe -a br_netfilter ip_vs sctp || verdict=fail
run() {
	if cd "/mnt/$1" && ./test -test.v -test.timeout=40m -test.run="$pattern" >/tmp/log 2>&1 && ! grep -q -e '--- SKIP' /tmp/log; then
		if $verbose; then cat /tmp/log; fi
		echo "ok   $1 ($(grep -c '^--- PASS' /tmp/log) tests)"
	else
		cat /tmp/log
		echo "FAIL $1"
		verdict=fail
	fi
}
`

// Setting a terminal's mode waits for its output to drain.
const epilogue = "echo $verdict >/dev/ttyS2; stty -F /dev/ttyS1 sane; stty -F /dev/ttyS2 sane\n"

// packTests returns a disk with each package's test program and test data, and
// a script that runs them and writes "pass" or "fail" to the third serial port.
func packTests(ctx context.Context, o options, scratch string) (string, error) {
	goTool := func(args ...string) (string, error) {
		cmd := exec.CommandContext(ctx, "go", args...)
		cmd.Dir = o.module
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOARCH=amd64")
		return debian.Output(cmd)
	}
	const tested = "{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{.Dir}}{{end}}"
	list, err := goTool(append([]string{"list", "-f", tested}, o.packages...)...)
	if err != nil {
		return "", err
	} else if strings.TrimSpace(list) == "" {
		return "", fmt.Errorf("no tests in %s", strings.Join(o.packages, " "))
	}
	tree, err := filepath.Abs(filepath.Join(scratch, "tree"))
	if err != nil {
		return "", err
	}
	script := fmt.Sprintf("pattern=%s verbose=%t\n", quote(o.run), o.verbose) + prologue
	for line := range strings.Lines(list) {
		name, source, _ := strings.Cut(strings.TrimSpace(line), " ")
		if _, err := goTool("test", "-c", "-o", filepath.Join(tree, name, "test"), name); err != nil {
			return "", err
		}
		if data := filepath.Join(source, "testdata"); exists(data) {
			if err := os.CopyFS(filepath.Join(tree, name, "testdata"), os.DirFS(data)); err != nil {
				return "", err
			}
		}
		script += "run " + quote(name) + "\n"
	}
	if err := os.WriteFile(filepath.Join(tree, "run"), []byte(script+epilogue), 0o644); err != nil {
		return "", err
	}
	disk := filepath.Join(scratch, "tests")
	return disk, debian.MakeDisk(ctx, disk, tree)
}

// quote makes text one word of a shell script.
func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
