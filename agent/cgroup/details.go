package cgroup

import (
	"bytes"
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
	// Accounts fills User, System, Peak, LimitHits, OOMKills and Threads.
	Accounts
	// Traffic fills Disks.
	Traffic
)

// SelfMade returns the details that change only when a cgroup's own tasks run or its memory changes.
// Tasks stall without running, and cgroup v2 counts what the kernel writes back for them later.
func (m *Meter) SelfMade() Detail {
	if m.mounts.v2 {
		return Processes | Throttling | Accounts
	}
	return Processes | Throttling | Accounts | Traffic
}

// ReadDetails adds to what Read has filled. A figure that this kernel lacks is zero.
func (m *Meter) ReadDetails(r *kernelfile.Reader, cgroup string, detail Detail, u *Usage) {
	if detail&Traffic != 0 {
		u.Disks = nil // A copy of u may share them.
	}
	if detail == 0 || m.enter(r, "memory", cgroup) != nil {
		return
	}
	if detail&Processes != 0 {
		pids := r.Text("cgroup.procs")
		if len(pids) == 0 {
			pids = r.Text("container/cgroup.procs") // where crun puts them under systemd
		}
		u.Processes, u.PID = uint64(bytes.Count(pids, []byte{'\n'})), kernelfile.Number(pids)
	}
	if m.mounts.v2 {
		u.readDetailsV2(r, detail)
	} else {
		m.readDetailsV1(r, cgroup, detail, u)
	}
}

func (m *Meter) readDetailsV1(r *kernelfile.Reader, cgroup string, detail Detail, u *Usage) {
	const tick = time.Second / 100 // USER_HZ
	if detail&Accounts != 0 {
		u.Peak, u.LimitHits = r.Number("memory.max_usage_in_bytes"), r.Number("memory.failcnt")
		u.OOMKills = kernelfile.Field(r.Text("memory.oom_control"), "oom_kill")
		if m.enter(r, "cpuacct", cgroup) == nil {
			stat := r.Text("cpuacct.stat")
			u.User, u.System = time.Duration(kernelfile.Field(stat, "user"))*tick, time.Duration(kernelfile.Field(stat, "system"))*tick
		}
		if m.enter(r, "pids", cgroup) == nil {
			u.Threads = r.Number("pids.current")
		}
	}
	if detail&Throttling != 0 && m.enter(r, "cpu", cgroup) == nil {
		stat := r.Text("cpu.stat")
		u.Periods, u.ThrottledPeriods = kernelfile.Field(stat, "nr_periods"), kernelfile.Field(stat, "nr_throttled")
		u.ThrottledTime = time.Duration(kernelfile.Field(stat, "throttled_time"))
	}
	if detail&Traffic != 0 && m.enter(r, "blkio", cgroup) == nil {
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

// readDetailsV2 leaves out what cpu.stat has, since Read takes all of that.
func (u *Usage) readDetailsV2(r *kernelfile.Reader, detail Detail) {
	if detail&Pressure != 0 {
		u.CPUStall, u.MemoryStall, u.IOStall = stall(r.Text("cpu.pressure")), stall(r.Text("memory.pressure")), stall(r.Text("io.pressure"))
	}
	if detail&Accounts != 0 {
		u.Peak, u.Threads = r.Number("memory.peak"), r.Number("pids.current")
		events := r.Text("memory.events")
		u.LimitHits, u.OOMKills = kernelfile.Field(events, "max"), kernelfile.Field(events, "oom_kill")
	}
	if detail&Traffic != 0 {
		for device, rest := range kernelfile.Lines(r.Text("io.stat")) {
			if bytes.Contains(rest, []byte("rios=")) {
				d, number := u.disk(device), func(key string) uint64 { return kernelfile.Number(valueAfter(rest, key)) }
				d.Reads, d.Writes, d.ReadBytes, d.WriteBytes = number("rios="), number("wios="), number("rbytes="), number("wbytes=")
			}
		}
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
