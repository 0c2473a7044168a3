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
	Faults, MajorFaults, LimitHits, HighHits, OOMKills               uint64

	// PID is one of the processes, or zero.
	Processes, PID, Threads uint64
	Disks                   []DiskUsage

	CPUPressure, MemoryPressure, IOPressure *statsapi.PSIStats
}

// WorkingSet is the memory usage minus the inactive file cache.
func (u *Usage) WorkingSet() uint64 { return u.Memory - min(u.Memory, u.InactiveFile) }

// DiskUsage is the I/O to one block device, which is named major:minor.
type DiskUsage struct {
	Device                               string
	Reads, Writes, ReadBytes, WriteBytes uint64
}

// enter points r at a cgroup's folder. For a pod's cgroups, r keeps the QoS cgroup open, which many pods share.
func (s *StatsReader) enter(r *kernelfile.Reader, controller, cgroup string) error {
	mount, mounted := s.mounts.byController[controller]
	if s.mounts.v2 {
		mount = s.mounts.all[0]
	} else if !mounted {
		return fmt.Errorf("the %s controller is not mounted", controller)
	}
	pod := max(strings.LastIndex(cgroup, "pod"), 0)
	qos := max(strings.LastIndexByte(cgroup[:pod], '/'), 0)
	return r.EnterBelow(mount+cgroup[:qos], strings.TrimPrefix(cgroup[qos:], "/"))
}

// Read updates the CPU time and memory in u. It leaves the metrics that are StableWhenIdle as they are.
func (s *StatsReader) Read(r *kernelfile.Reader, cgroup string, u *Usage) error {
	if err := s.enter(r, "memory", cgroup); err != nil {
		return err
	}
	stat := r.Text("memory.stat")
	if len(stat) == 0 {
		return fmt.Errorf("cannot read memory.stat in %s", s.MemoryDir(cgroup))
	}
	u.parseMemoryStat(stat, s.mounts.v2)
	if s.mounts.v2 {
		s.readV2(r, u)
		return nil
	}
	u.Memory = r.Number("memory.usage_in_bytes")
	if s.enter(r, "cpuacct", cgroup) == nil {
		u.CPU = time.Duration(r.Number("cpuacct.usage"))
	}
	u.Time = time.Now()
	return nil
}

func (s *StatsReader) readV2(r *kernelfile.Reader, u *Usage) {
	stat := r.Text("cpu.stat")
	micros := func(key string) time.Duration { return time.Duration(kernelfile.Field(stat, key)) * time.Microsecond }
	u.Time, u.CPU, u.User, u.System, u.ThrottledTime = time.Now(), micros("usage_usec"), micros("user_usec"), micros("system_usec"), micros("throttled_usec")
	u.Periods, u.ThrottledPeriods = kernelfile.Field(stat, "nr_periods"), kernelfile.Field(stat, "nr_throttled")
	u.CPUPressure, u.MemoryPressure, u.IOPressure, u.Disks = nil, nil, nil, nil
	if current := r.Text("memory.current"); len(current) > 0 {
		u.Memory = kernelfile.Number(current)
		u.Swap = r.Number("memory.swap.current")
	} else if r.Enter(s.proc) == nil {
		// The root cgroup has no memory.current. This sum is what cgroup v1 reports for its root.
		info := r.Text("meminfo")
		u.Memory, u.Swap = u.RSS+u.Cache, 1024*(kernelfile.Field(info, "SwapTotal:")-kernelfile.Field(info, "SwapFree:"))
	}
}

func (u *Usage) parseMemoryStat(stat []byte, v2 bool) {
	for key, rest := range kernelfile.Lines(stat) {
		// On v1 only the total_ lines include child cgroups. They come last, so they overwrite the others.
		// Page faults are the exception: stock reports the cgroup's own.
		if !v2 && !bytes.HasSuffix(key, []byte("fault")) {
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
