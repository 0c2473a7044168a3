package spec

import (
	"bytes"
	"os"
	"path/filepath"

	"github.com/opencontainers/cgroups"

	"keelson/internal/selinux"
)

// Host holds the kernel features that a config depends on.
type Host struct {
	// HugePageSizes are in the cgroup's notation, such as "2MB".
	HugePageSizes []string
	// SwapControl is set if cgroups can limit swap.
	SwapControl       bool
	SELinux, AppArmor bool
	// ThermalPaths are the CPUs' throttle counters, a side channel that containers must not see.
	ThermalPaths []string
}

// ReadHost inspects the running kernel. Call it once.
func ReadHost() Host {
	// Glob fails only on a malformed pattern.
	thermal, _ := filepath.Glob("/sys/devices/system/cpu/cpu[0-9]*/thermal_throttle")
	return Host{
		HugePageSizes: cgroups.HugePageSizes(),
		SwapControl:   hasSwapControl(),
		SELinux:       selinux.Enabled(),
		AppArmor:      hasAppArmor(),
		ThermalPaths:  thermal,
	}
}

func hasSwapControl() bool {
	if !cgroups.IsCgroup2UnifiedMode() {
		return exists("/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes")
	}
	// The root cgroup has no limit files, so look in the daemon's own.
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	return err == nil && exists(filepath.Join("/sys/fs/cgroup", own[""], "memory.swap.max"))
}

func hasAppArmor() bool {
	enabled, err := os.ReadFile("/sys/module/apparmor/parameters/enabled")
	return err == nil && bytes.HasPrefix(enabled, []byte("Y")) && exists("/sys/kernel/security/apparmor")
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
