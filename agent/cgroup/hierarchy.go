package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"
)

const mountPoint = "/sys/fs/cgroup"

// IsV2 reports whether the machine mounts only the unified hierarchy of cgroup v2.
func IsV2() bool { return isV2(mountPoint) }

func isV2(mount string) bool {
	_, err := os.Stat(filepath.Join(mount, "cgroup.controllers"))
	return err == nil
}

// hierarchies says where the machine's cgroups are mounted.
type hierarchies struct {
	v2           bool
	all          []string
	byController map[string]string
}

func findHierarchies(mount string) (hierarchies, error) {
	h := hierarchies{v2: isV2(mount), byController: map[string]string{}}
	add := func(dir string, controllers []string) {
		h.all = append(h.all, dir)
		for _, controller := range controllers {
			h.byController[controller] = dir
		}
	}
	if h.v2 {
		controllers, err := os.ReadFile(filepath.Join(mount, "cgroup.controllers"))
		if err != nil {
			return h, fmt.Errorf("find the cgroup controllers: %w", err)
		}
		add(mount, strings.Fields(string(controllers)))
	} else {
		entries, err := os.ReadDir(mount)
		if err != nil {
			return h, fmt.Errorf("find the cgroup hierarchies: %w", err)
		}
		for _, entry := range entries {
			// Skip symlinks, such as cpu to cpu,cpuacct, and the empty folder that systemd leaves in a
			// container when the host mounts those two controllers separately.
			if _, err := os.Stat(filepath.Join(mount, entry.Name(), "cgroup.procs")); entry.IsDir() && err == nil {
				add(filepath.Join(mount, entry.Name()), strings.Split(entry.Name(), ","))
			}
		}
	}
	for _, controller := range []string{"cpu", "memory"} {
		if h.byController[controller] == "" {
			return h, fmt.Errorf("%s has no %s controller: enable it on the kernel's command line, or delegate it to this container", mount, controller)
		}
	}
	return h, nil
}

// mounted returns those of the controllers that the machine has.
func (h hierarchies) mounted(controllers ...string) []string {
	return slices.DeleteFunc(controllers, func(controller string) bool { return h.byController[controller] == "" })
}

// limited returns the controllers that Keelson sets limits in, if the machine has them.
func (h hierarchies) limited() []string { return h.mounted("cpu", "memory", "pids", "hugetlb") }

// children returns the folders of the cgroups directly below one. An unreadable cgroup has none.
func children(dir string) (dirs []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(dir, entry.Name()))
		}
	}
	return dirs
}

// A hugeTLBFile is a control file that limits the usage or, from Linux 5.7, the reservations of one huge page size.
type hugeTLBFile struct {
	name     string
	pageSize int64
}

// hugeTLBFiles lists a cgroup's files that have names such as hugetlb.2MB.max and hugetlb.2MB.rsvd.limit_in_bytes.
func hugeTLBFiles(dir string) (files []hugeTLBFile, _ error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		parts := strings.Split(entry.Name(), ".")
		if last := parts[len(parts)-1]; len(parts) < 3 || parts[0] != "hugetlb" || last != "max" && last != "limit_in_bytes" {
			continue
		}
		size, err := resource.ParseQuantity(strings.Replace(parts[1], "B", "i", 1))
		if err != nil {
			return nil, fmt.Errorf("read the page size in %s: %w", filepath.Join(dir, entry.Name()), err)
		}
		files = append(files, hugeTLBFile{entry.Name(), size.Value()})
	}
	return files, err
}

// A kernel is the operations whose behaviour is special to the cgroup file system. Tests replace it.
type kernel interface {
	// Mkdir makes a cgroup and its parents.
	Mkdir(dir string) error
	// Write sets a control file, which must exist.
	Write(file, value string) error
	// Rmdir removes a cgroup, or fails with EBUSY if it has processes or children.
	Rmdir(dir string) error
}

type cgroupFS struct{}

func (cgroupFS) Mkdir(dir string) error { return os.MkdirAll(dir, 0o755) }

func (cgroupFS) Rmdir(dir string) error { return unix.Rmdir(dir) }

// Write avoids os.File, which would spend five more system calls on registering with Go's poller.
func (cgroupFS) Write(file, value string) error {
	fd, err := unix.Open(file, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: file, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	// Lowering a memory limit reclaims pages, and any signal interrupts that.
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Write(fd, []byte(value))
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: file, Err: err}
	}
	return nil
}
