// Package debian owns the disk images of virtual machines: it installs each one once, in the lab's cache.
package debian

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// The defaults of a Recipe.
const (
	Kernel   = "linux-image-cloud-amd64"
	Packages = "systemd,systemd-sysv,dbus,udev,kmod,mount,procps,iproute2,iptables,nftables,ipset,ipvsadm,conntrack"
)

// A Recipe describes an image.
type Recipe struct {
	Kernel   string // the kernel's package
	Packages string // the others, with commas between them
	UnitName string // a systemd unit, which the kernel's command line can ask for
	Unit     string // its text
	Script   string // runs last, in a chroot of the image
}

// Ensure returns a folder with the files vmlinuz, initrd.img and root.
func Ensure(ctx context.Context, cache string, r Recipe) (string, error) {
	if err := installTools(ctx); err != nil {
		return "", err
	}
	recipe := sha256.Sum256([]byte(r.Kernel + r.Packages + r.Unit + r.Script))
	image := filepath.Join(cache, fmt.Sprintf("vm-%x", recipe[:6]))
	if exists(image) {
		return image, nil
	}
	_, _ = fmt.Fprintf(os.Stderr, "Installing Debian with %s in %s\n", r.Kernel, image)
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	partial, err := os.MkdirTemp(cache, "vm-partial-")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(partial) }()
	if err := buildImage(ctx, partial, r); err != nil {
		return "", err
	}
	// Another run may have finished first.
	if err := os.Rename(partial, image); err != nil && !exists(image) {
		return "", err
	}
	return image, nil
}

func installTools(ctx context.Context) error {
	var missing []string
	for program, name := range map[string]string{"qemu-system-x86_64": "qemu-system-x86", "mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs"} {
		if _, err := exec.LookPath(program); err != nil {
			missing = append(missing, name)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	_, _ = fmt.Fprintln(os.Stderr, "Installing", strings.Join(missing, ", "))
	if _, err := Output(exec.CommandContext(ctx, "apt-get", "update", "-qq")); err != nil {
		return err
	}
	install := exec.CommandContext(ctx, "apt-get", append([]string{"install", "-y", "-qq", "--no-install-recommends"}, missing...)...)
	install.Env = append(install.Environ(), "DEBIAN_FRONTEND=noninteractive")
	_, err := Output(install)
	return err
}

// buildImage installs the host's Debian release, from the host's package sources.
func buildImage(ctx context.Context, dir string, r Recipe) error {
	release, err := Output(exec.CommandContext(ctx, "sh", "-c", `. /etc/os-release && printf %s "$VERSION_CODENAME"`))
	if err != nil {
		return err
	}
	sources, err := Output(exec.CommandContext(ctx, "apt-get", "indextargets", "--no-release-info",
		"--format", "deb $(REPO_URI) $(RELEASE) $(COMPONENT)", "Created-By: Packages", "Component: main", "Architecture: amd64"))
	if err != nil {
		return err
	}
	tree := filepath.Join(dir, "tree")
	bootstrap := exec.CommandContext(ctx, "mmdebstrap", "--mode=root", "--variant=essential", "--include="+r.Packages+","+r.Kernel,
		"--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-exclude=/usr/share/locale/*", release, tree, "-")
	bootstrap.Stdin = strings.NewReader(sources)
	// Its mounts must end with it, or removing the tree would reach the host's /dev.
	bootstrap.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if _, err := Output(bootstrap); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(tree, "etc/systemd/system", r.UnitName), []byte(r.Unit), 0o644); err != nil {
		return err
	}
	if _, err := Output(exec.CommandContext(ctx, "chroot", tree, "sh", "-ec", r.Script)); err != nil {
		return err
	}
	for _, name := range []string{"vmlinuz", "initrd.img"} {
		found, _ := filepath.Glob(filepath.Join(tree, "boot", name+"-*"))
		if len(found) != 1 {
			return fmt.Errorf("package %s installed %d files like /boot/%s, want 1", r.Kernel, len(found), name)
		}
		if err := os.Rename(found[0], filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return errors.Join(MakeDisk(ctx, filepath.Join(dir, "root"), tree), os.RemoveAll(tree))
}

// MakeDisk writes a sparse disk image that holds a folder's files.
func MakeDisk(ctx context.Context, path, from string) error {
	_, err := Output(exec.CommandContext(ctx, "mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", from, path, "8G"))
	return err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// Output returns what a command prints. An error carries the end of it.
func Output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, Tail(string(out)+stderr.String()))
	}
	return string(out), nil
}

// Tail returns as much of the end of a text as an error should carry.
func Tail(text string) string { return text[max(0, len(text)-3000):] }
