// Package programs owns the lab's cache of programs: it installs or builds each one once.
package programs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"
)

// DefaultVersion is the oldest release that Keelson serves, and the only one that conda-forge has.
const DefaultVersion = "1.34.3"

// NewestVersion is the newest release whose control plane Keelson serves.
const NewestVersion = "1.37.2"

// Versions lists every release that Keelson serves, oldest first.
func Versions() []string { return []string{DefaultVersion, "1.35.4", "1.36.3", NewestVersion} }

// A Cache holds the programs for one Kubernetes version, outside the checkout.
type Cache struct {
	Dir      string
	Version  string
	Progress io.Writer `json:"-"`
}

// Open returns the cache in $LAB_CACHE, or else in the user's cache folder.
func Open(version string, progress io.Writer) (Cache, error) {
	if !regexp.MustCompile(`^1\.\d+\.\d+$`).MatchString(version) {
		return Cache{}, fmt.Errorf("version %q: want a Kubernetes release, such as %s", version, DefaultVersion)
	}
	dir := os.Getenv("LAB_CACHE")
	if dir == "" {
		base, err := os.UserCacheDir()
		if err != nil {
			return Cache{}, err
		}
		dir = filepath.Join(base, "keelson-lab")
	}
	dir, err := filepath.Abs(dir)
	return Cache{dir, version, progress}, err
}

// Path lists the folders that hold the cache's programs.
func (c Cache) Path() []string {
	return []string{
		c.kubernetesDir("bin"), c.kubernetesDir("conda/bin"),
		filepath.Join(c.Dir, "bin"), filepath.Join(c.Dir, containerd.folder(), "bin"), filepath.Join(c.Dir, etcd.folder(), "bin"),
		filepath.Join(c.Dir, runc.folder(), "bin"), filepath.Join(c.Dir, runc.folder(), "conda/bin"),
		filepath.Join(c.Dir, coredns.folder(), "bin"), filepath.Join(c.Dir, coredns.folder(), "conda/bin"),
	}
}

// Find returns the path of a program in the cache, or "" if it is not there.
func (c Cache) Find(name string) string {
	for _, dir := range c.Path() {
		if path := filepath.Join(dir, name); exists(path) {
			return path
		}
	}
	return ""
}

func (c Cache) kubernetesDir(sub string) string {
	return filepath.Join(c.Dir, "kubernetes-"+c.Version, sub)
}

// Install makes sure of all that a cluster needs.
func (c Cache) Install(ctx context.Context) error {
	for _, step := range []func(context.Context) error{
		c.installPackages, c.installKubernetes, c.installRunc, c.installCoreDNS, c.buildSmall,
		func(ctx context.Context) error { return c.build(ctx, containerd) },
		func(ctx context.Context) error { return c.build(ctx, etcd) },
		func(ctx context.Context) error {
			return c.buildKubernetes(ctx, "agnhost", "build", "k8s.io/kubernetes/test/images/agnhost")
		},
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// InstallSuite makes sure of upstream's e2e suite, and of the programs in the images that only it uses.
func (c Cache) InstallSuite(ctx context.Context) error {
	for _, program := range [][]string{
		{"ginkgo", "build", "github.com/onsi/ginkgo/v2/ginkgo"},
		{"nonewprivs", "build", "k8s.io/kubernetes/test/images/nonewprivs"},
		{"regression-issue-74839", "build", "k8s.io/kubernetes/test/images/regression-issue-74839"},
		{"e2e.test", "test", "-c", "-vet=off", c.versionFlags(), "k8s.io/kubernetes/test/e2e"},
		{"sample-apiserver", "build", "-ldflags=-s -w", "k8s.io/sample-apiserver"},
	} {
		if err := c.buildKubernetes(ctx, program[0], program[1], program[2:]...); err != nil {
			return err
		}
	}
	return nil
}

// once runs install, with progress shown, unless done. It waits for another process at the same work.
func (c Cache) once(ctx context.Context, what string, done func() bool, install func() error) error {
	if done() {
		return nil
	}
	start := time.Now()
	_, _ = fmt.Fprintf(c.Progress, "Installing %s\n", what)
	if err := os.MkdirAll(filepath.Join(c.Dir, "locks"), 0o755); err != nil {
		return err
	}
	lock, err := os.Create(filepath.Join(c.Dir, "locks", url.PathEscape(what)))
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	for syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == syscall.EWOULDBLOCK {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Second):
		}
	}
	if done() {
		return nil
	}
	result := make(chan error)
	go func() { result <- install() }()
	for {
		select {
		case <-time.After(30 * time.Second):
			_, _ = fmt.Fprintf(c.Progress, "  still at %s after %s\n", what, time.Since(start).Round(time.Second))
		case err := <-result:
			if err != nil {
				return fmt.Errorf("install %s: %w", what, errors.Join(ctx.Err(), err))
			}
			return nil
		}
	}
}

// run returns a command's standard output. An error carries the end of what it printed.
func run(ctx context.Context, dir string, env []string, command ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), env...)
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	out, err := cmd.Output()
	if err != nil {
		all := append(out, stderr.Bytes()...)
		return nil, fmt.Errorf("%s: %w\n%s", strings.Join(command, " "), err, all[max(0, len(all)-2000):])
	}
	return out, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
