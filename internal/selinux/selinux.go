// Package selinux tells whether the node has SELinux, and which label its policy gives to containers' files.
package selinux

import (
	"bytes"
	"cmp"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// SharedLabel is the label of files that containers of every level may use.
const SharedLabel = "system_u:object_r:container_file_t:s0"

// Enabled reports whether a policy is loaded, enforcing or not.
func Enabled() bool {
	var mount unix.Statfs_t
	if unix.Statfs("/sys/fs/selinux", &mount) != nil {
		return false
	}
	own, err := os.ReadFile("/proc/self/attr/current")
	return err == nil && isEnabled(mount, own)
}

// isEnabled judges what is at /sys/fs/selinux, and the process's own label. A read-only mount is how a container is
// told to act as if there were no SELinux, and the runtime obeys that. Without a policy, every process is "kernel".
func isEnabled(mount unix.Statfs_t, own []byte) bool {
	return uint32(mount.Type) == unix.SELINUX_MAGIC && mount.Flags&unix.ST_RDONLY == 0 && string(bytes.TrimRight(own, "\x00\n")) != "kernel"
}

// Share gives a folder the SharedLabel. Files that are made in it later inherit its type.
func Share(dir string) error {
	return os.NewSyscallError("setxattr", unix.Setxattr(dir, "security.selinux", []byte(SharedLabel), 0))
}

// ShareWithPlugins lets confined plugins put their sockets in a folder. A failure only draws a warning, since
// privileged plugins need no label.
func ShareWithPlugins(dir string) {
	if err := Share(dir); err != nil {
		slog.Warn("Cannot label a folder for unprivileged plugins", "folder", dir, "err", err)
	}
}

// FileContext returns the label that the policy configured in dir gives to containers' files.
func FileContext(dir string) string {
	policy := setting(filepath.Join(dir, "config"), "SELINUXTYPE")
	return cmp.Or(setting(filepath.Join(dir, policy, "contexts", "lxc_contexts"), "file"), SharedLabel)
}

// setting returns the value of a key in a key=value file, or "" if the file or the key is missing.
func setting(path, key string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if name, value, _ := strings.Cut(line, "="); strings.TrimSpace(name) == key {
			return strings.Trim(strings.TrimSpace(value), `"`)
		}
	}
	return ""
}
