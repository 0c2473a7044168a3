package cgroup

import (
	"bytes"
	"fmt"
	"strings"
	"time"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/kernelfile"
)

// Usage is what a cgroup has used. Memory is in bytes.
type Usage struct {
	Time time.Time

	CPU, User, System, ThrottledTime time.Duration
	Periods, ThrottledPeriods        uint64

	Memory, Peak, RSS, Cache, Mapped, Swap, ActiveFile, InactiveFile uint64
	Faults, MajorFaults, LimitHits, OOMKills                         uint64

	// PID is one of the processes, or zero.
	Processes, PID, Threads uint64
	Disks                   []DiskUsage

	CPUStall, MemoryStall, IOStall *statsapi.PSIStats
}

// WorkingSet is the memory in use less the cache that the kernel would drop first.
func (u *Usage) WorkingSet() uint64 { return u.Memory - min(u.Memory, u.InactiveFile) }

// DiskUsage is the traffic to one block device, which is named major:minor.
type DiskUsage struct {
	Device                               string
	Reads, Writes, ReadBytes, WriteBytes uint64
}

// enter chooses a cgroup's folder. That of its pod's tier is the base, which all pods there share.
func (m *Meter) enter(r *kernelfile.Reader, controller, cgroup string) error {
	mount, mounted := m.mounts.byController[controller]
	if m.mounts.v2 {
		mount = m.mounts.all[0]
	} else if !mounted {
		return fmt.Errorf("the %s controller is not mounted", controller)
	}
	pod := max(strings.LastIndex(cgroup, "pod"), 0)
	tier := max(strings.LastIndexByte(cgroup[:pod], '/'), 0)
	return r.EnterBelow(mount+cgroup[:tier], strings.TrimPrefix(cgroup[tier:], "/"))
}

// Read brings a cgroup's CPU time and memory up to date. It leaves the details that
// are SelfMade as they are.
func (m *Meter) Read(r *kernelfile.Reader, cgroup string, u *Usage) error {
	if err := m.enter(r, "memory", cgroup); err != nil {
		return err
	}
	stat := r.Text("memory.stat")
	if len(stat) == 0 {
		return fmt.Errorf("cannot read memory.stat in %s", m.MemoryDir(cgroup))
	}
	u.takeMemory(stat, m.mounts.v2)
	if m.mounts.v2 {
		m.readV2(r, u)
		return nil
	}
	u.Memory = r.Number("memory.usage_in_bytes")
	if m.enter(r, "cpuacct", cgroup) == nil {
		u.CPU = time.Duration(r.Number("cpuacct.usage"))
	}
	u.Time = time.Now()
	return nil
}

func (m *Meter) readV2(r *kernelfile.Reader, u *Usage) {
	stat := r.Text("cpu.stat")
	micros := func(key string) time.Duration { return time.Duration(kernelfile.Field(stat, key)) * time.Microsecond }
	u.Time, u.CPU, u.User, u.System, u.ThrottledTime = time.Now(), micros("usage_usec"), micros("user_usec"), micros("system_usec"), micros("throttled_usec")
	u.Periods, u.ThrottledPeriods = kernelfile.Field(stat, "nr_periods"), kernelfile.Field(stat, "nr_throttled")
	u.CPUStall, u.MemoryStall, u.IOStall, u.Disks = nil, nil, nil, nil
	if current := r.Text("memory.current"); len(current) > 0 {
		u.Memory = kernelfile.Number(current)
		u.Swap = r.Number("memory.swap.current")
	} else if r.Enter(m.proc) == nil {
		// The machine's root has no counters. This sum is the one that v1 makes there.
		info := r.Text("meminfo")
		u.Memory, u.Swap = u.RSS+u.Cache, 1024*(kernelfile.Field(info, "SwapTotal:")-kernelfile.Field(info, "SwapFree:"))
	}
}

func (u *Usage) takeMemory(stat []byte, v2 bool) {
	for key, rest := range kernelfile.Lines(stat) {
		// On v1 only the totals count the cgroups below. They come last, and so prevail.
		if !v2 {
			key = bytes.TrimPrefix(key, []byte("total_"))
		}
		switch n := kernelfile.Number(rest); string(key) {
		case "rss", "anon":
			u.RSS = n
		case "cache", "file":
			u.Cache = n
		case "mapped_file", "file_mapped":
			u.Mapped = n
		case "swap":
			u.Swap = n
		case "active_file":
			u.ActiveFile = n
		case "inactive_file":
			u.InactiveFile = n
		case "pgfault":
			u.Faults = n
		case "pgmajfault":
			u.MajorFaults = n
		}
	}
}
