package main

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/test/harness/lab/sandbox"
)

// node gives a node its own standard paths, reports readiness on descriptor 3, and then reaps orphans.
// The host folders in keep stay visible, even if they lie below one of those paths.
func node(home string, keep []string) error {
	if os.Getpid() != 1 {
		return fmt.Errorf("node must start in namespaces of its own")
	}
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	for _, step := range []func() error{
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") },
		func() error { return unix.Sethostname([]byte(filepath.Base(home))) },
		mountKernelFilesystems,
		mountCgroups,
		func() error { return mountOwnFolders(home, keep) },
		shadowSysctls,
		// User namespaces need one /proc with nothing mounted over it.
		func() error { return mountNew("proc", "/run/proc", "") },
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") },
		func() error { return os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0) },
		func() error { _, err := unix.Write(3, []byte("ready")); return err },
		func() error { return unix.Close(3) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	for {
		if pid, _ := unix.Wait4(-1, nil, unix.WNOHANG, nil); pid <= 0 {
			<-exits
		}
	}
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

func mountNew(kind, target, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	return mount(kind, target, kind, 0, options)
}

func mountKernelFilesystems() error {
	for _, m := range [][2]string{{"proc", "/proc"}, {"sysfs", "/sys"}, {"bpf", "/sys/fs/bpf"}, {"tmpfs", "/sys/fs/cgroup"}} {
		if err := mountNew(m[0], m[1], ""); err != nil {
			return err
		}
	}
	return nil
}

func mountCgroups() error {
	hierarchies, err := sandbox.Hierarchies()
	if err != nil {
		return err
	}
	for _, h := range hierarchies {
		kind, options := "cgroup", h.Controllers
		if options == "" {
			kind = "cgroup2"
		} else if strings.HasPrefix(options, "name=") {
			options = "none," + options
		}
		if err := mountNew(kind, h.Mount, options); err != nil {
			return err
		}
		if err := sandbox.Join([]string{h.Mount}, sandbox.Leaf); err != nil {
			return err
		}
	}
	return nil
}

func mountOwnFolders(home string, keep []string) error {
	private := []string{"/var/lib", "/var/log", "/tmp", "/mnt", "/opt"}
	hidden := map[string]int{}
	for _, dir := range keep {
		for _, cover := range append(private, "/run") {
			if strings.HasPrefix(dir, cover+"/") {
				fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
				if err != nil {
					return fmt.Errorf("open %s: %w", dir, err)
				}
				hidden[dir] = fd
			}
		}
	}
	if err := mountNew("tmpfs", "/run", "mode=755"); err != nil {
		return err
	}
	for _, dir := range private {
		if err := os.MkdirAll(home+dir, 0o755); err != nil {
			return err
		}
		if err := mount(home+dir, dir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	if err := unix.Chmod("/tmp", 0o1777); err != nil {
		return err
	}
	for _, dir := range []string{"/etc", "/usr/libexec"} {
		upper, work := home+dir, home+"/overlay"+dir
		for _, layer := range []string{upper, work} {
			if err := os.MkdirAll(layer, 0o755); err != nil {
				return err
			}
		}
		if err := mountNew("overlay", dir, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, upper, work)); err != nil {
			return err
		}
	}
	for dir, fd := range hidden {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
		if err := mount(fmt.Sprintf("/proc/self/fd/%d", fd), dir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}

// shadowSysctls covers the machine-wide settings that a node agent changes with copies, so that the
// host keeps its own.
func shadowSysctls() error {
	for _, key := range []string{
		"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops",
		"kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes",
	} {
		original, shadow := "/proc/sys/"+key, "/run/"+strings.ReplaceAll(key, "/", ".")
		value, err := os.ReadFile(original)
		if err != nil {
			return err
		}
		if err := os.WriteFile(shadow, value, 0o644); err != nil {
			return err
		}
		if err := mount(shadow, original, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}
