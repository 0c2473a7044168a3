package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

// packTests returns a disk with each package's test program and test data, and
// a script that runs them and writes the verdict to the third serial port.
func packTests(ctx context.Context, o options, scratch string) (string, error) {
	goTool := func(args ...string) (string, error) {
		cmd := exec.CommandContext(ctx, "go", args...)
		cmd.Dir = o.module
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOARCH=amd64")
		return output(cmd)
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
	script := `echo "Linux $(uname -r), $(systemctl --version | head -n 1), $(stat -f -c %T /sys/fs/cgroup)"` + "\nverdict=pass\n"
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
		script += fmt.Sprintf("if cd /mnt/%[1]s && ./test -test.run=%[2]s -test.v=%[3]s; then echo ok %[1]s; else echo FAIL %[1]s; verdict=fail; fi\n",
			quote(name), quote(o.run), strconv.FormatBool(o.verbose))
	}
	// Setting a terminal's mode waits for its output to drain.
	script += "echo $verdict >/dev/ttyS2; stty -F /dev/ttyS1 sane; stty -F /dev/ttyS2 sane\n"
	if err := os.WriteFile(filepath.Join(tree, "run"), []byte("export KEELSON_VM=1\nstty -F /dev/ttyS1 -onlcr\n"+script), 0o644); err != nil {
		return "", err
	}
	disk := filepath.Join(scratch, "tests")
	return disk, makeDisk(ctx, disk, tree)
}

// quote makes text one word of a shell script.
func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
