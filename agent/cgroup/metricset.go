package cgroup

import (
	"bytes"
	"strconv"
	"time"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/kernelfile"
)

// A MetricSet selects optional fields of a Usage, beyond CPU time and memory. Each costs more file reads.
type MetricSet uint8

// The optional fields of a Usage.
const (
	// Pressure fills CPUPressure, MemoryPressure and IOPressure, on cgroup v2.
	Pressure MetricSet = 1 << iota
	// Processes fills Processes and PID.
	Processes
	// Throttling fills Periods, ThrottledPeriods and ThrottledTime.
	Throttling
	// Accounting fills User, System, Peak, LimitHits, HighHits, OOMKills and Threads.
	Accounting
	// DiskIO fills Disks.
	DiskIO
)

// StableWhenIdle returns the metrics that cannot change while a cgroup's CPU time and memory stay
// the same. Pressure is not among them, since tasks stall without running. Nor is disk I/O on
// cgroup v2, which charges later writeback to the cgroup.
func (s *StatsReader) StableWhenIdle() MetricSet {
	if s.mounts.v2 {
		return Processes | Throttling | Accounting
	}
	return Processes | Throttling | Accounting | DiskIO
}

// ReadMetrics adds optional metrics to a Usage that Read has filled. One that this kernel lacks is zero.
func (s *StatsReader) ReadMetrics(r *kernelfile.Reader, cgroup string, metrics MetricSet, u *Usage) {
	if metrics&DiskIO != 0 {
		u.Disks = nil // A copy of u may share the slice.
	}
	if metrics == 0 || s.enter(r, "memory", cgroup) != nil {
		return
	}
	if metrics&Processes != 0 {
		pids := r.Text("cgroup.procs")
		if len(pids) == 0 {
			pids = r.Text("container/cgroup.procs") // where crun puts them under systemd
		}
		u.Processes, u.PID = uint64(bytes.Count(pids, []byte{'\n'})), kernelfile.Number(pids)
	}
	if s.mounts.v2 {
		u.readMetricsV2(r, metrics)
	} else {
		s.readMetricsV1(r, cgroup, metrics, u)
	}
}

func (s *StatsReader) readMetricsV1(r *kernelfile.Reader, cgroup string, metrics MetricSet, u *Usage) {
	const tick = time.Second / 100 // USER_HZ
	if metrics&Accounting != 0 {
		u.Peak, u.LimitHits = r.Number("memory.max_usage_in_bytes"), r.Number("memory.failcnt")
		u.OOMKills = kernelfile.Field(r.Text("memory.oom_control"), "oom_kill")
		if s.enter(r, "cpuacct", cgroup) == nil {
			stat := r.Text("cpuacct.stat")
			u.User, u.System = time.Duration(kernelfile.Field(stat, "user"))*tick, time.Duration(kernelfile.Field(stat, "system"))*tick
		}
		if s.enter(r, "pids", cgroup) == nil {
			u.Threads = r.Number("pids.current")
		}
	}
	if metrics&Throttling != 0 && s.enter(r, "cpu", cgroup) == nil {
		stat := r.Text("cpu.stat")
		u.Periods, u.ThrottledPeriods = kernelfile.Field(stat, "nr_periods"), kernelfile.Field(stat, "nr_throttled")
		u.ThrottledTime = time.Duration(kernelfile.Field(stat, "throttled_time"))
	}
	if metrics&DiskIO != 0 && s.enter(r, "blkio", cgroup) == nil {
		u.parseBlkio(r.Text("blkio.throttle.io_serviced_recursive"), func(d *DiskUsage) (_, _ *uint64) { return &d.Reads, &d.Writes })
		if len(u.Disks) > 0 {
			u.parseBlkio(r.Text("blkio.throttle.io_service_bytes_recursive"), func(d *DiskUsage) (_, _ *uint64) { return &d.ReadBytes, &d.WriteBytes })
		}
	}
}

// parseBlkio parses lines such as "8:0 Read 12" into the two fields that fields selects.
func (u *Usage) parseBlkio(text []byte, fields func(*DiskUsage) (read, written *uint64)) {
	for device, rest := range kernelfile.Lines(text) {
		if n, ok := bytes.CutPrefix(rest, []byte("Read")); ok {
			read, _ := fields(u.disk(device))
			*read = kernelfile.Number(n)
		} else if n, ok := bytes.CutPrefix(rest, []byte("Write")); ok {
			_, written := fields(u.disk(device))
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

// readMetricsV2 skips cpu.stat, which Read has already parsed in full.
func (u *Usage) readMetricsV2(r *kernelfile.Reader, metrics MetricSet) {
	if metrics&Pressure != 0 {
		u.CPUPressure, u.MemoryPressure, u.IOPressure = parsePSI(r.Text("cpu.pressure")), parsePSI(r.Text("memory.pressure")), parsePSI(r.Text("io.pressure"))
	}
	if metrics&Accounting != 0 {
		u.Peak, u.Threads = r.Number("memory.peak"), r.Number("pids.current")
		events := r.Text("memory.events")
		u.LimitHits, u.HighHits, u.OOMKills = kernelfile.Field(events, "max"), kernelfile.Field(events, "high"), kernelfile.Field(events, "oom_kill")
	}
	if metrics&DiskIO != 0 {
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

// parsePSI parses a pressure file. It returns nil for an empty text, as on a kernel without PSI.
func parsePSI(text []byte) *statsapi.PSIStats {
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
