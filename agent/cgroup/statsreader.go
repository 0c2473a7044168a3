package cgroup

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"keelson/internal/kernelfile"
)

// A StatsReader finds cgroups and reads their usage and limits. It names a cgroup by its path
// within a hierarchy, such as /kubepods/burstable.
type StatsReader struct {
	mounts hierarchies
	proc   string
}

// NewStatsReader finds the hierarchies of the machine whose files are under root.
func NewStatsReader(root string) (*StatsReader, error) {
	mounts, err := findHierarchies(filepath.Join(root, mountPoint))
	return &StatsReader{mounts, filepath.Join(root, "proc")}, err
}

// MemoryDir returns the folder of a cgroup's memory controller.
func (s *StatsReader) MemoryDir(cgroup string) string {
	return filepath.Join(s.mounts.byController["memory"], cgroup)
}

// Container returns the cgroup of a container or sandbox, or "" if it has none
// on this machine. parent is its pod's cgroup, or "" if the runtime placed it.
func (s *StatsReader) Container(parent, id string) string {
	parents := []string{parent}
	if parent == "" {
		parents = []string{"/k8s.io", "/system.slice", "/crio", "/"}
	}
	for _, parent := range parents {
		if dir, found := containerDir(s.MemoryDir(parent), id); found {
			return path.Join(parent, filepath.Base(dir))
		}
	}
	return ""
}

// Self returns the cgroup of this process.
func (s *StatsReader) Self() (string, error) {
	file := filepath.Join(s.proc, "self/cgroup")
	text, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) == 3 && (s.mounts.v2 && fields[1] == "" || slices.Contains(strings.Split(fields[1], ","), "memory")) {
			return fields[2], nil
		}
	}
	return "", fmt.Errorf("%s names no memory cgroup", file)
}

// Limits are the limits that a cgroup's files show. Zero means unlimited.
type Limits struct {
	// Quota and Period are in microseconds, and Shares is on cgroup v1's scale.
	Quota, Period, Shares, Threads uint64
	// On cgroup v1, Swap limits memory and swap together.
	Memory, Swap uint64
	// Reserved is the memory that is protected from reclaim: on cgroup v1, the soft limit.
	Reserved uint64
	// HasSwapLimit tells a swap limit of zero from no limit.
	HasSwapLimit bool
}

// ReadLimits returns a cgroup's limits. For the root cgroup, Memory and Swap are the machine's totals.
func (s *StatsReader) ReadLimits(r *kernelfile.Reader, cgroup string) (l Limits) {
	memory, swap, reserved := "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.soft_limit_in_bytes"
	if s.mounts.v2 {
		memory, swap, reserved = "memory.max", "memory.swap.max", "memory.min"
	}
	switch {
	case cgroup == "/" && r.Enter(s.proc) == nil:
		info := r.Text("meminfo")
		l.Memory, l.Swap, l.HasSwapLimit = 1024*kernelfile.Field(info, "MemTotal:"), 1024*kernelfile.Field(info, "SwapTotal:"), true
	case s.enter(r, "memory", cgroup) == nil:
		l.Memory, _ = parseLimit(r.Text(memory))
		l.Reserved, _ = parseLimit(r.Text(reserved))
		l.Swap, l.HasSwapLimit = parseLimit(r.Text(swap))
	}
	if s.enter(r, "pids", cgroup) == nil {
		l.Threads = r.Number("pids.max")
	}
	switch {
	case s.enter(r, "cpu", cgroup) != nil:
	case s.mounts.v2:
		var quota [2]uint64
		kernelfile.Numbers(r.Text("cpu.max"), quota[:])
		l.Quota, l.Period = quota[0], quota[1]
		if weight := r.Number("cpu.weight"); weight > 0 {
			l.Shares = 2 + (weight-1)*262142/9999
		}
	default:
		l.Quota, l.Period, l.Shares = r.Number("cpu.cfs_quota_us"), r.Number("cpu.cfs_period_us"), r.Number("cpu.shares")
	}
	return l
}

// parseLimit parses a limit in bytes, and reports false for unlimited: "max" on v2, a huge number on v1.
func parseLimit(text []byte) (uint64, bool) {
	if n := kernelfile.Number(text); len(text) > 0 && text[0] != 'm' && n < 1<<62 {
		return n, true
	}
	return 0, false
}
