package cgroup

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/kernelfile"
)

// A Detail is a set of figures beyond CPU time and memory, each of which costs more reads.
type Detail uint8

// The details of a Usage.
const (
	// Pressure fills CPUStall, MemoryStall and IOStall, on cgroup v2.
	Pressure Detail = 1 << iota
	// Processes fills Processes and PID.
	Processes
	// Throttling fills Periods, ThrottledPeriods and ThrottledTime.
	Throttling
	// Accounts fills User, System, Peak, LimitHits, OOMKills, Threads and Disks.
	Accounts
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

// Bounds are the limits that a cgroup has now. Zero means none.
type Bounds struct {
	// Quota and Period are in microseconds, and Shares is on cgroup v1's scale.
	Quota, Period, Shares, Threads uint64
	// On cgroup v1, Swap bounds memory and swap together.
	Memory, Swap uint64
	// SwapBounded tells a limit of zero from none.
	SwapBounded bool
}

func (m *Meter) enter(r *kernelfile.Reader, controller, cgroup string) error {
	mount, mounted := m.mounts.byController[controller]
	if m.mounts.v2 {
		mount = m.mounts.all[0]
	} else if !mounted {
		r.Close()
		return fmt.Errorf("the %s controller is not mounted", controller)
	}
	return r.Enter(mount + cgroup)
}

// Read returns a cgroup's usage. A figure that this kernel lacks is zero.
func (m *Meter) Read(r *kernelfile.Reader, cgroup string, detail Detail) (Usage, error) {
	u := Usage{Time: time.Now()}
	if err := m.enter(r, "memory", cgroup); err != nil {
		return u, err
	}
	stat := r.Text("memory.stat")
	if len(stat) == 0 {
		return u, fmt.Errorf("cannot read memory.stat in %s", m.MemoryDir(cgroup))
	}
	u.takeMemory(stat, m.mounts.v2)
	if detail&Processes != 0 {
		pids := r.Text("cgroup.procs")
		if len(pids) == 0 {
			pids = r.Text("container/cgroup.procs") // where crun puts them under systemd
		}
		u.Processes, u.PID = uint64(bytes.Count(pids, []byte{'\n'})), kernelfile.Number(pids)
	}
	if m.mounts.v2 {
		m.readV2(r, &u, detail)
	} else {
		m.readV1(r, &u, cgroup, detail)
	}
	return u, nil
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

func (m *Meter) readV1(r *kernelfile.Reader, u *Usage, cgroup string, detail Detail) {
	const tick = time.Second / 100 // USER_HZ
	accounts := detail&Accounts != 0
	u.Memory = r.Number("memory.usage_in_bytes")
	if accounts {
		u.Peak, u.LimitHits = r.Number("memory.max_usage_in_bytes"), r.Number("memory.failcnt")
		u.OOMKills = kernelfile.Field(r.Text("memory.oom_control"), "oom_kill")
	}
	if m.enter(r, "cpuacct", cgroup) == nil {
		u.CPU, u.Time = time.Duration(r.Number("cpuacct.usage")), time.Now()
		if accounts {
			stat := r.Text("cpuacct.stat")
			u.User, u.System = time.Duration(kernelfile.Field(stat, "user"))*tick, time.Duration(kernelfile.Field(stat, "system"))*tick
		}
	}
	if detail&Throttling != 0 && m.enter(r, "cpu", cgroup) == nil {
		stat := r.Text("cpu.stat")
		u.Periods, u.ThrottledPeriods = kernelfile.Field(stat, "nr_periods"), kernelfile.Field(stat, "nr_throttled")
		u.ThrottledTime = time.Duration(kernelfile.Field(stat, "throttled_time"))
	}
	if accounts && m.enter(r, "pids", cgroup) == nil {
		u.Threads = r.Number("pids.current")
	}
	if accounts && m.enter(r, "blkio", cgroup) == nil {
		u.takeBlkio(r.Text("blkio.throttle.io_serviced_recursive"), func(d *DiskUsage) (_, _ *uint64) { return &d.Reads, &d.Writes })
		if len(u.Disks) > 0 {
			u.takeBlkio(r.Text("blkio.throttle.io_service_bytes_recursive"), func(d *DiskUsage) (_, _ *uint64) { return &d.ReadBytes, &d.WriteBytes })
		}
	}
}

// takeBlkio reads lines such as "8:0 Read 12".
func (u *Usage) takeBlkio(text []byte, figures func(*DiskUsage) (read, written *uint64)) {
	for device, rest := range kernelfile.Lines(text) {
		if n, ok := bytes.CutPrefix(rest, []byte("Read")); ok {
			read, _ := figures(u.disk(device))
			*read = kernelfile.Number(n)
		} else if n, ok := bytes.CutPrefix(rest, []byte("Write")); ok {
			_, written := figures(u.disk(device))
			*written = kernelfile.Number(n)
		}
	}
}

func (u *Usage) disk(device []byte) *DiskUsage {
	for i := range u.Disks {
		if u.Disks[i].Device == string(device) {
			return &u.Disks[i]
		}
	}
	u.Disks = append(u.Disks, DiskUsage{Device: string(device)})
	return &u.Disks[len(u.Disks)-1]
}

func (m *Meter) readV2(r *kernelfile.Reader, u *Usage, detail Detail) {
	stat := r.Text("cpu.stat")
	micros := func(key string) time.Duration { return time.Duration(kernelfile.Field(stat, key)) * time.Microsecond }
	u.Time, u.CPU, u.User, u.System, u.ThrottledTime = time.Now(), micros("usage_usec"), micros("user_usec"), micros("system_usec"), micros("throttled_usec")
	u.Periods, u.ThrottledPeriods = kernelfile.Field(stat, "nr_periods"), kernelfile.Field(stat, "nr_throttled")
	if detail&Pressure != 0 {
		u.CPUStall, u.MemoryStall, u.IOStall = stall(r.Text("cpu.pressure")), stall(r.Text("memory.pressure")), stall(r.Text("io.pressure"))
	}
	if detail&Accounts != 0 {
		u.Peak, u.Threads = r.Number("memory.peak"), r.Number("pids.current")
		events := r.Text("memory.events")
		u.LimitHits, u.OOMKills = kernelfile.Field(events, "max"), kernelfile.Field(events, "oom_kill")
		for device, rest := range kernelfile.Lines(r.Text("io.stat")) {
			if bytes.Contains(rest, []byte("rios=")) {
				d, number := u.disk(device), func(key string) uint64 { return kernelfile.Number(valueAfter(rest, key)) }
				d.Reads, d.Writes, d.ReadBytes, d.WriteBytes = number("rios="), number("wios="), number("rbytes="), number("wbytes=")
			}
		}
	}
	if current := r.Text("memory.current"); len(current) > 0 {
		u.Memory = kernelfile.Number(current)
		u.Swap = r.Number("memory.swap.current")
	} else if r.Enter(m.proc) == nil {
		// The machine's root has no counters. This sum is the one that v1 makes there.
		info := r.Text("meminfo")
		u.Memory, u.Swap = u.RSS+u.Cache, 1024*(kernelfile.Field(info, "SwapTotal:")-kernelfile.Field(info, "SwapFree:"))
	}
}

// valueAfter returns the value that follows a key such as "avg10=" in a line.
func valueAfter(line []byte, key string) []byte {
	_, rest, _ := bytes.Cut(line, []byte(key))
	value, _, _ := bytes.Cut(rest, []byte{' '})
	return value
}

// stall reads a pressure file, which is empty if the kernel keeps no such figures.
func stall(text []byte) *statsapi.PSIStats {
	if len(text) == 0 {
		return nil
	}
	var stats statsapi.PSIStats
	for kind, rest := range kernelfile.Lines(text) {
		average := func(key string) float64 {
			percent, _ := strconv.ParseFloat(string(valueAfter(rest, key)), 64)
			return percent
		}
		data := statsapi.PSIData{Total: kernelfile.Number(valueAfter(rest, "total=")), Avg10: average("avg10="), Avg60: average("avg60="), Avg300: average("avg300=")}
		if string(kind) == "full" {
			stats.Full = data
		} else {
			stats.Some = data
		}
	}
	return &stats
}

// Bounds returns a cgroup's limits. Those of the root's memory and swap are the machine's sizes.
func (m *Meter) Bounds(r *kernelfile.Reader, cgroup string) (b Bounds) {
	memory, swap := "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"
	if m.mounts.v2 {
		memory, swap = "memory.max", "memory.swap.max"
	}
	switch {
	case cgroup == "/" && r.Enter(m.proc) == nil:
		info := r.Text("meminfo")
		b.Memory, b.Swap, b.SwapBounded = 1024*kernelfile.Field(info, "MemTotal:"), 1024*kernelfile.Field(info, "SwapTotal:"), true
	case m.enter(r, "memory", cgroup) == nil:
		b.Memory, _ = bound(r.Text(memory))
		b.Swap, b.SwapBounded = bound(r.Text(swap))
	}
	if m.enter(r, "pids", cgroup) == nil {
		b.Threads = r.Number("pids.max")
	}
	switch {
	case m.enter(r, "cpu", cgroup) != nil:
	case m.mounts.v2:
		var quota [2]uint64
		kernelfile.Numbers(r.Text("cpu.max"), quota[:])
		b.Quota, b.Period = quota[0], quota[1]
		if weight := r.Number("cpu.weight"); weight > 0 {
			b.Shares = 2 + (weight-1)*262142/9999
		}
	default:
		b.Quota, b.Period, b.Shares = r.Number("cpu.cfs_quota_us"), r.Number("cpu.cfs_period_us"), r.Number("cpu.shares")
	}
	return b
}

// bound reads a limit in bytes. For none, v2 has a word and v1 a huge number.
func bound(text []byte) (uint64, bool) {
	if n := kernelfile.Number(text); len(text) > 0 && text[0] != 'm' && n < 1<<62 {
		return n, true
	}
	return 0, false
}
