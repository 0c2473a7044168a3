// Package sandbox owns what a lab instance holds on the host: one state folder and a few cgroups.
// Its namespaces and mounts live only as long as the processes in those cgroups.
package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// Root holds the state folder of every instance.
const Root = "/var/tmp/keelson-lab"

// Dir returns the state folder of the named instance.
func Dir(name string) (string, error) {
	if !regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,39}$`).MatchString(name) {
		return "", fmt.Errorf("lab name %q: use up to 40 lower-case letters, digits and dashes", name)
	}
	return filepath.Join(Root, name), nil
}

// Claim creates the state folder dir. It fails with fs.ErrExist if the instance exists.
func Claim(dir string) error {
	if err := os.MkdirAll(Root, 0o755); err != nil {
		return err
	}
	info, err := os.Lstat(Root)
	if err != nil {
		return err
	}
	if !info.IsDir() || !ownedByRoot(info) {
		return fmt.Errorf("%s must be a folder that belongs to root", Root)
	}
	return os.Mkdir(dir, 0o700)
}

// Destroy ends every process of the instance in dir, then removes its cgroups, its loop devices and its state.
// An instance that does not exist is not an error.
func Destroy(dir string) error {
	records, err := filepath.Glob(filepath.Join(dir, "*", cgroupRecord))
	if err != nil {
		return err
	}
	var cgroups []string
	for _, record := range records {
		dirs, err := Cgroups(filepath.Dir(record))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		cgroups = append(cgroups, dirs...)
	}
	if err := removeCgroups(cgroups); err != nil {
		return err
	}
	if err := DetachLoops(dir); err != nil {
		return err
	}
	if err := removeUnmounted(dir); err != nil {
		return err
	}
	_ = os.Remove(Root) // stays while another instance uses it
	return nil
}

// Halt ends every process of the hub or node in home, and removes its cgroups. Its files stay.
func Halt(home string) error {
	cgroups, err := Cgroups(home)
	if err != nil {
		return err
	}
	return removeCgroups(cgroups)
}

// removeUnmounted deletes dir unless something is mounted in it.
func removeUnmounted(dir string) error {
	resolved, err := filepath.EvalSymlinks(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(resolved))
	if err != nil {
		return err
	}
	if len(mounts) > 0 {
		return fmt.Errorf("not removing %s: unmount %s first", dir, mounts[0].Mountpoint)
	}
	return os.RemoveAll(dir)
}

// Check reports, in one line, why this machine cannot run a lab.
func Check() error {
	if os.Geteuid() != 0 {
		return errors.New("the lab needs root, to make namespaces and cgroups")
	}
	for _, namespace := range []string{"cgroup", "ipc", "mnt", "net", "pid", "uts"} {
		if _, err := os.Stat("/proc/self/ns/" + namespace); err != nil {
			return fmt.Errorf("the lab needs a kernel with %s namespaces", namespace)
		}
	}
	// A fresh machine has these as modules, not yet loaded. The checks below say if that failed.
	_ = exec.Command("modprobe", "-qa", "overlay", "br_netfilter").Run()
	filesystems, err := os.ReadFile("/proc/filesystems")
	if err != nil {
		return err
	}
	if !strings.Contains(string(filesystems), "\toverlay\n") {
		return errors.New("the lab needs a kernel with overlayfs")
	}
	if _, err := os.Stat("/proc/sys/net/bridge/bridge-nf-call-iptables"); err != nil {
		return errors.New("the lab needs a kernel with br_netfilter")
	}
	return nil
}
