package machine

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"keelson/test/harness/repo"
	"keelson/test/harness/vm/debian"
)

//go:embed files/boot.sh
var bootScript string

// Build compiles a package of the test module, such as ./harness/vm/workload, so that it runs in a machine or an image.
func Build(ctx context.Context, pkg, output string) error {
	checkout, err := repo.Root()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", output, pkg)
	cmd.Dir = filepath.Join(checkout, "test")
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOARCH=amd64")
	_, err = debian.Output(cmd)
	return err
}

// makeDisks makes the disk of programs and then a copy of the image's, unless that copy exists.
func (m *Machine) makeDisks(ctx context.Context, image string) error {
	if _, err := os.Stat(m.path("root")); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	tree := m.path("tree")
	defer func() { _ = os.RemoveAll(tree) }()
	if err := os.MkdirAll(filepath.Join(tree, "libraries"), 0o755); err != nil {
		return err
	}
	for _, name := range slices.Concat([]string{"containerd", "containerd-shim-runc-v2", "ctr", "runc"}, m.options.Programs) {
		if err := m.addProgram(ctx, tree, name); err != nil {
			return err
		}
	}
	script := fmt.Sprintf("name=%s ip=%s gateway=%s port=%d\n", m.Name, m.IP, m.cluster.Hub.IP, guestPort) + bootScript
	if err := errors.Join(os.WriteFile(filepath.Join(tree, "boot"), []byte(script), 0o644), Build(ctx, "./harness/vm/guest", filepath.Join(tree, "guest"))); err != nil {
		return err
	}
	if err := debian.MakeDisk(ctx, m.path("programs"), tree); err != nil {
		return err
	}
	if err := copyFile(ctx, filepath.Join(image, "root"), m.path("root.partial")); err != nil {
		return err
	}
	return os.Rename(m.path("root.partial"), m.path("root"))
}

// addProgram copies a program, and those of its libraries that come from the cache too.
// The others are Debian's, which the image has.
func (m *Machine) addProgram(ctx context.Context, tree, name string) error {
	cache := m.cluster.Cache
	path := cache.Find(name)
	if path == "" {
		return fmt.Errorf("%s is not in %s", name, cache.Dir)
	}
	err := copyFile(ctx, path, filepath.Join(tree, "bin", name))
	libraries, _ := exec.CommandContext(ctx, "ldd", path).Output() // it fails on a static program
	for _, match := range regexp.MustCompile(`(/\S+) \(0x`).FindAllStringSubmatch(string(libraries), -1) {
		if strings.HasPrefix(match[1], cache.Dir+"/") {
			err = errors.Join(err, copyFile(ctx, match[1], filepath.Join(tree, "libraries", match[1])))
		}
	}
	return err
}

// copyFile copies a file, and keeps it sparse.
func copyFile(ctx context.Context, from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	_, err := debian.Output(exec.CommandContext(ctx, "cp", "--dereference", "--reflink=auto", from, to))
	return err
}
