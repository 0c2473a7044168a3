package cgroup

import "keelson/internal/kernelfile"

// Bounds are the limits that a cgroup has now. Zero means none.
type Bounds struct {
	// Quota and Period are in microseconds, and Shares is on cgroup v1's scale.
	Quota, Period, Shares, Threads uint64
	// On cgroup v1, Swap bounds memory and swap together.
	Memory, Swap uint64
	// SwapBounded tells a limit of zero from none.
	SwapBounded bool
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
