package stats

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/agent/cgroup"
	"keelson/internal/kernelfile"
)

// WriteCAdvisor writes /metrics/cadvisor. It fails only before it has written anything.
func (s *Stats) WriteCAdvisor(ctx context.Context, w io.Writer) error {
	m, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	var r kernelfile.Reader
	defer r.Close()
	rows, err := s.cgroupRows(ctx, m, &r)
	if err != nil {
		return err
	}
	p, root := newPage(w), &rows[0]
	devices := &devices{reader: &r, dir: filepath.Join(s.options.HostRoot, "sys/dev/block"), labels: map[string]string{}}
	s.writeFilesystems(ctx, p, root, devices)
	p.cpu(rows)
	p.memory(rows)
	p.accounts(where(rows, func(r *row) bool { return r.detail&cgroup.Accounts != 0 }), devices)
	p.network(rows)
	p.pressure(rows)
	p.each(where(rows, func(r *row) bool { return r.detail&cgroup.Processes != 0 }), "container_processes", gauge, "Processes in the container.", func(r *row) float64 { return float64(r.Processes) })
	p.each(rows, "container_last_seen", gauge, "When the container was read, in seconds since 1970.", func(r *row) float64 { return float64(r.Time.Unix()) })
	p.startTimes(rows)

	node := s.options.Node().Status
	identity := labelSet("boot_id", node.NodeInfo.BootID, "machine_id", node.NodeInfo.MachineID, "system_uuid", node.NodeInfo.SystemUUID)
	single := func(name, help, labels string, value float64) {
		p.family(name, gauge, help)
		p.sample(labels, "", value, time.Time{})
	}
	single("machine_cpu_cores", "Logical CPUs.", identity, float64(node.Capacity.Cpu().Value()))
	single("machine_memory_bytes", "Memory of the machine.", identity, float64(root.bounds.Memory))
	single("machine_swap_bytes", "Swap of the machine.", identity, float64(root.bounds.Swap))
	single("machine_scrape_error", "Always 0: a scrape that fails has status 500.", "", 0)
	single("container_scrape_error", "Always 0: a scrape that fails has status 500.", "", 0)
	_ = p.out.Flush() // A client that has left needs no reply.
	return nil
}

// cgroupRows reads every cgroup that is reported, the root first.
func (s *Stats) cgroupRows(ctx context.Context, m *machine, r *kernelfile.Reader) ([]row, error) {
	const detail = cgroup.Accounts | cgroup.Traffic | cgroup.Pressure | cgroup.Throttling
	var rows []row
	add := func(read *reading, c containerPlace, namespace, pod string, links []link) {
		labels := labelSet("container", c.name, "id", c.path, "image", c.image, "name", c.id, "namespace", namespace, "pod", pod)
		rows = append(rows, row{read, labels, c.started, links})
	}
	for _, place := range m.all {
		read, err := m.read(r, place, need{detail: detail})
		if err == nil {
			add(&read, containerPlace{place: place}, "", "", nil)
		} else if place == m.root {
			return nil, fmt.Errorf("read the node's usage: %w", err)
		}
	}
	rows[0].links = s.links(r, "self")
	image, asked := "", false
	for _, read := range s.readPods(ctx, m, r, need{detail | cgroup.Processes, shareFor}) {
		places, pod := read.places, read.places.pod
		// A sandbox only sleeps, so its details are not worth their reads.
		sandbox, _ := m.read(r, places.sandbox.place, need{cgroup.Processes, shareFor})
		links := s.podLinks(r, &sandbox, read)
		if !sandbox.blank() {
			if !asked {
				image, asked = s.sandboxImage(ctx, places.sandbox.id), true
			}
			add(&sandbox, containerPlace{id: places.sandbox.id, image: image, place: places.sandbox.place}, pod.Namespace, pod.Name, links)
			links = nil
		}
		if total := read.total(); !total.blank() && (places.path != "" || links != nil) {
			add(&total, containerPlace{place: places.place}, pod.Namespace, pod.Name, links)
		}
		for i, c := range places.containers {
			if !read.containers[i].blank() {
				add(&read.containers[i], c, pod.Namespace, pod.Name, nil)
			}
		}
	}
	return rows, nil
}

// sandboxImage asks the runtime once. Queries tell a sandbox from its pod by this label, so it is never empty.
func (s *Stats) sandboxImage(ctx context.Context, sandboxID string) string {
	const unnamed = "pause"
	if image := s.sandbox.Load(); image != nil {
		return *image
	}
	ctx, cancel := context.WithTimeout(ctx, runtimePatience)
	defer cancel()
	reply, err := s.options.Runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: sandboxID, Verbose: true})
	if err != nil {
		return unnamed
	}
	var info struct{ Image string }
	_ = json.Unmarshal([]byte(reply.GetInfo()["info"]), &info) // CRI does not promise this field.
	image := cmp.Or(info.Image, unnamed)
	s.sandbox.Store(&image)
	return image
}

func (p *page) cpu(rows []row) {
	p.family("container_cpu_usage_seconds_total", counter, "CPU time used, in core-seconds.")
	for _, r := range rows {
		p.sample(r.labels, `cpu="total"`, r.CPU.Seconds(), r.Time)
	}
	capped := where(rows, func(r *row) bool { return r.detail&cgroup.Throttling != 0 })
	p.each(capped, "container_cpu_cfs_periods_total", counter, "Periods in which the container ran.", func(r *row) float64 { return float64(r.Periods) })
	p.each(capped, "container_cpu_cfs_throttled_periods_total", counter, "Periods in which it used up its quota.", func(r *row) float64 { return float64(r.ThrottledPeriods) })
	p.each(capped, "container_cpu_cfs_throttled_seconds_total", counter, "Time for which its quota held it back.", func(r *row) float64 { return r.ThrottledTime.Seconds() })
	p.each(capped, "container_spec_cpu_quota", gauge, "Microseconds of CPU allowed in each period.", func(r *row) float64 { return float64(r.bounds.Quota) })
	p.each(rows, "container_spec_cpu_period", gauge, "The length of a period, in microseconds.", func(r *row) float64 { return float64(r.bounds.Period) })
	p.each(rows, "container_spec_cpu_shares", gauge, "The container's weight.", func(r *row) float64 { return float64(r.bounds.Shares) })
}

func (p *page) memory(rows []row) {
	size := func(name, help string, value func(*row) uint64) {
		p.each(rows, name, gauge, help, func(r *row) float64 { return float64(value(r)) })
	}
	size("container_memory_usage_bytes", "Memory in use, with all cache.", func(r *row) uint64 { return r.Memory })
	size("container_memory_working_set_bytes", "Memory in use, less inactive cache.", func(r *row) uint64 { return r.WorkingSet() })
	size("container_memory_rss", "Bytes of anonymous memory.", func(r *row) uint64 { return r.RSS })
	size("container_memory_cache", "Bytes of page cache.", func(r *row) uint64 { return r.Cache })
	size("container_memory_mapped_file", "Bytes of mapped files.", func(r *row) uint64 { return r.Mapped })
	size("container_memory_swap", "Bytes of swap in use.", func(r *row) uint64 { return r.Swap })
	size("container_memory_total_active_file_bytes", "Page cache that was used lately.", func(r *row) uint64 { return r.ActiveFile })
	size("container_memory_total_inactive_file_bytes", "Page cache that was not.", func(r *row) uint64 { return r.InactiveFile })
	size("container_spec_memory_limit_bytes", "The limit on memory, or 0.", func(r *row) uint64 { return r.bounds.Memory })
	size("container_spec_memory_swap_limit_bytes", "The limit on swap, or 0.", func(r *row) uint64 { return r.bounds.Swap })
}

func (p *page) accounts(rows []row, devices *devices) {
	p.each(rows, "container_cpu_user_seconds_total", counter, "CPU time in user mode.", func(r *row) float64 { return r.User.Seconds() })
	p.each(rows, "container_cpu_system_seconds_total", counter, "CPU time in the kernel.", func(r *row) float64 { return r.System.Seconds() })
	p.each(rows, "container_memory_max_usage_bytes", gauge, "The most memory ever in use.", func(r *row) float64 { return float64(r.Peak) })
	p.each(rows, "container_memory_failcnt", counter, "Times that memory reached its limit.", func(r *row) float64 { return float64(r.LimitHits) })
	p.each(rows, "container_oom_events_total", counter, "Processes killed for lack of memory.", func(r *row) float64 { return float64(r.OOMKills) })
	p.each(rows, "container_threads", gauge, "Threads in the container.", func(r *row) float64 { return float64(r.Threads) })
	p.each(rows, "container_threads_max", gauge, "The limit on threads, or 0.", func(r *row) float64 { return float64(r.bounds.Threads) })
	p.family("container_memory_failures_total", counter, "Page faults.")
	for _, r := range rows {
		p.sample(r.labels, `failure_type="pgfault",scope="container"`, float64(r.Faults), r.Time)
		p.sample(r.labels, `failure_type="pgfault",scope="hierarchy"`, float64(r.Faults), r.Time)
		p.sample(r.labels, `failure_type="pgmajfault",scope="container"`, float64(r.MajorFaults), r.Time)
		p.sample(r.labels, `failure_type="pgmajfault",scope="hierarchy"`, float64(r.MajorFaults), r.Time)
	}
	traffic := func(name, help string, value func(cgroup.DiskUsage) uint64) {
		p.family(name, counter, help)
		for _, r := range rows {
			for _, disk := range r.Disks {
				p.sample(r.labels, devices.label(disk.Device), float64(value(disk)), r.Time)
			}
		}
	}
	traffic("container_fs_reads_total", "Reads from a device.", func(d cgroup.DiskUsage) uint64 { return d.Reads })
	traffic("container_fs_writes_total", "Writes to a device.", func(d cgroup.DiskUsage) uint64 { return d.Writes })
	traffic("container_fs_reads_bytes_total", "Bytes read from a device.", func(d cgroup.DiskUsage) uint64 { return d.ReadBytes })
	traffic("container_fs_writes_bytes_total", "Bytes written to a device.", func(d cgroup.DiskUsage) uint64 { return d.WriteBytes })
}

func (p *page) network(rows []row) {
	labels := map[string]string{}
	direction := func(name string, first int) {
		for column, unit := range []string{inBytes: "bytes", inPackets: "packets", inErrors: "errors", inDrops: "packets_dropped"} {
			p.family("container_network_"+name+"_"+unit+"_total", counter, "A counter of a network interface.")
			for _, r := range rows {
				for _, l := range r.links {
					if labels[l.name] == "" {
						labels[l.name] = labelSet("interface", l.name)
					}
					p.sample(r.labels, labels[l.name], float64(l.columns[first+column]), r.Time)
				}
			}
		}
	}
	direction("receive", received)
	direction("transmit", transmitted)
}

func (p *page) pressure(rows []row) {
	resource := func(name string, stall func(*row) *statsapi.PSIStats) {
		known := where(rows, func(r *row) bool { return stall(r) != nil })
		p.each(known, "container_pressure_"+name+"_waiting_seconds_total", counter, "Time in which some task waited.", func(r *row) float64 { return float64(stall(r).Some.Total) / 1e6 })
		p.each(known, "container_pressure_"+name+"_stalled_seconds_total", counter, "Time in which every task waited.", func(r *row) float64 { return float64(stall(r).Full.Total) / 1e6 })
	}
	resource("cpu", func(r *row) *statsapi.PSIStats { return r.CPUStall })
	resource("memory", func(r *row) *statsapi.PSIStats { return r.MemoryStall })
	resource("io", func(r *row) *statsapi.PSIStats { return r.IOStall })
}
