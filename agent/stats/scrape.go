package stats

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/agent/cgroup"
	"keelson/internal/kernelfile"
)

// WriteCAdvisor writes /metrics/cadvisor. It fails only before it has written anything.
func (s *Stats) WriteCAdvisor(ctx context.Context, w io.Writer) error {
	n, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	var r kernelfile.Reader
	defer r.Close()
	rows, err := s.cgroupRows(ctx, n, &r)
	if err != nil {
		return err
	}
	out, root := newTextWriter(w), &rows[0]
	_ = r.Enter(filepath.Join(s.options.HostRoot, "sys/dev/block")) // If it fails, devices are named by number.
	devices := &blockDevices{reader: &r, labels: map[string]string{}}
	s.writeFilesystems(ctx, out, root, devices)
	out.cpu(rows)
	out.memory(rows)
	out.accounting(filterRows(rows, func(r *row) bool { return r.metrics&cgroup.Accounting != 0 }), devices)
	s.writeDescriptors(out, n, rows)
	out.network(rows)
	out.pressure(rows)
	out.each(filterRows(rows, func(r *row) bool { return r.metrics&cgroup.Processes != 0 }), "container_processes", gauge, "Processes in the container.", func(r *row) float64 { return float64(r.Processes) })
	out.each(rows, "container_last_seen", gauge, "When the container was read, in seconds since 1970.", func(r *row) float64 { return float64(r.Time.Unix()) })
	out.startTimes(rows)

	node := s.options.Node().Status
	identity := labelSet("boot_id", node.NodeInfo.BootID, "machine_id", node.NodeInfo.MachineID, "system_uuid", node.NodeInfo.SystemUUID)
	single := func(name, help, labels string, value float64) {
		out.family(name, gauge, help)
		out.series(labels, "", value, time.Time{})
	}
	single("machine_cpu_cores", "Logical CPUs.", identity, float64(node.Capacity.Cpu().Value()))
	single("machine_memory_bytes", "Memory of the machine.", identity, float64(root.limits.Memory))
	single("machine_swap_bytes", "Swap of the machine.", identity, float64(root.limits.Swap))
	single("machine_scrape_error", "Always 0: a scrape that fails has status 500.", "", 0)
	single("container_scrape_error", "Always 0: a scrape that fails has status 500.", "", 0)
	_ = out.out.Flush() // It fails only if the client has disconnected.
	return nil
}

// cgroupRows samples every cgroup that is reported. The root comes first.
func (s *Stats) cgroupRows(ctx context.Context, n *nodeCgroups, r *kernelfile.Reader) ([]row, error) {
	const metrics = cgroup.Accounting | cgroup.DiskIO | cgroup.Pressure | cgroup.Throttling
	var rows []row
	add := func(usage *sample, c containerCgroup, name, namespace, pod string, interfaces []netInterface) {
		labels := labelSet("container", c.name, "id", c.path, "image", c.image, "name", name, "namespace", namespace, "pod", pod)
		rows = append(rows, row{sample: usage, labels: labels, started: c.started, interfaces: interfaces})
	}
	for _, info := range n.all {
		usage, err := n.read(r, info, readOptions{metrics: metrics})
		if err == nil {
			add(&usage, containerCgroup{cgroupInfo: info}, "", "", "", nil)
		} else if info == n.root {
			return nil, fmt.Errorf("read the node's usage: %w", err)
		}
	}
	rows[0].interfaces = s.interfaces(r, "self")
	pods, names := s.readPods(ctx, n, r, readOptions{metrics | cgroup.Processes, scrapeMaxAge}), s.namer()
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	for _, usage := range pods {
		cgroups, pod := usage.cgroups, usage.cgroups.pod
		// A sandbox's process only sleeps, so its optional metrics are not worth reading.
		sandbox, _ := n.read(r, cgroups.sandbox.cgroupInfo, readOptions{cgroup.Processes, scrapeMaxAge})
		interfaces := s.podInterfaces(ctx, r, &sandbox, usage)
		if c, name := names.sandbox(ctx, cgroups, &sandbox); name != "" {
			add(&sandbox, c, name, pod.Namespace, pod.Name, interfaces)
			interfaces = nil
		}
		if total := usage.total(); !total.empty() && (cgroups.path != "" || interfaces != nil) {
			add(&total, containerCgroup{cgroupInfo: cgroups.cgroupInfo}, "", pod.Namespace, pod.Name, interfaces)
		}
		for i, c := range cgroups.containers {
			if !usage.containers[i].empty() {
				add(&usage.containers[i], c, names.container(cgroups, c), pod.Namespace, pod.Name, nil)
				rows[len(rows)-1].container = c.cgroupInfo
			}
		}
	}
	return rows, nil
}

func (w *textWriter) cpu(rows []row) {
	w.family("container_cpu_usage_seconds_total", counter, "CPU time used, in core-seconds.")
	for _, r := range rows {
		w.series(r.labels, `cpu="total"`, r.CPU.Seconds(), r.Time)
	}
	capped := filterRows(rows, func(r *row) bool { return r.metrics&cgroup.Throttling != 0 })
	w.each(capped, "container_cpu_cfs_periods_total", counter, "Periods in which the container ran.", func(r *row) float64 { return float64(r.Periods) })
	w.each(capped, "container_cpu_cfs_throttled_periods_total", counter, "Periods in which it used up its quota.", func(r *row) float64 { return float64(r.ThrottledPeriods) })
	w.each(capped, "container_cpu_cfs_throttled_seconds_total", counter, "Time for which its quota held it back.", func(r *row) float64 { return r.ThrottledTime.Seconds() })
	w.each(capped, "container_spec_cpu_quota", gauge, "Microseconds of CPU allowed in each period.", func(r *row) float64 { return float64(r.limits.Quota) })
	w.each(rows, "container_spec_cpu_period", gauge, "The length of a period, in microseconds.", func(r *row) float64 { return float64(r.limits.Period) })
	w.each(rows, "container_spec_cpu_shares", gauge, "The container's weight.", func(r *row) float64 { return float64(r.limits.Shares) })
}

func (w *textWriter) memory(rows []row) {
	size := func(name, help string, value func(*row) uint64) {
		w.each(rows, name, gauge, help, func(r *row) float64 { return float64(value(r)) })
	}
	size("container_memory_usage_bytes", "Memory in use, with all cache.", func(r *row) uint64 { return r.Memory })
	size("container_memory_working_set_bytes", "Memory in use, less inactive cache.", func(r *row) uint64 { return r.WorkingSet() })
	size("container_memory_rss", "Bytes of anonymous memory.", func(r *row) uint64 { return r.RSS })
	size("container_memory_cache", "Bytes of page cache.", func(r *row) uint64 { return r.Cache })
	size("container_memory_mapped_file", "Bytes of mapped files.", func(r *row) uint64 { return r.Mapped })
	size("container_memory_swap", "Bytes of swap in use.", func(r *row) uint64 { return r.Swap })
	size("container_memory_total_active_file_bytes", "Page cache that was used lately.", func(r *row) uint64 { return r.ActiveFile })
	size("container_memory_total_inactive_file_bytes", "Page cache that was not.", func(r *row) uint64 { return r.InactiveFile })
	size("container_spec_memory_limit_bytes", "The limit on memory, or 0.", func(r *row) uint64 { return r.limits.Memory })
	size("container_spec_memory_swap_limit_bytes", "The limit on swap, or 0.", func(r *row) uint64 { return r.limits.Swap })
}

func (w *textWriter) accounting(rows []row, devices *blockDevices) {
	w.each(rows, "container_cpu_user_seconds_total", counter, "CPU time in user mode.", func(r *row) float64 { return r.User.Seconds() })
	w.each(rows, "container_cpu_system_seconds_total", counter, "CPU time in the kernel.", func(r *row) float64 { return r.System.Seconds() })
	w.each(rows, "container_memory_max_usage_bytes", gauge, "The most memory ever in use.", func(r *row) float64 { return float64(r.Peak) })
	w.each(rows, "container_memory_failcnt", counter, "Times that memory reached its limit.", func(r *row) float64 { return float64(r.LimitHits) })
	w.each(rows, "container_memory_events_max_total", counter, "Times that memory reached its limit.", func(r *row) float64 { return float64(r.LimitHits) })
	w.each(rows, "container_memory_events_high_total", counter, "Times that tasks were throttled for their memory.", func(r *row) float64 { return float64(r.HighHits) })
	w.each(rows, "container_spec_memory_reservation_limit_bytes", gauge, "Memory that is protected from reclaim.", func(r *row) float64 { return float64(r.limits.Reserved) })
	w.each(rows, "container_oom_events_total", counter, "Processes killed for lack of memory.", func(r *row) float64 { return float64(r.OOMKills) })
	w.each(rows, "container_threads", gauge, "Threads in the container.", func(r *row) float64 { return float64(r.Threads) })
	w.each(rows, "container_threads_max", gauge, "The limit on threads, or 0.", func(r *row) float64 { return float64(r.limits.Threads) })
	w.family("container_memory_failures_total", counter, "Page faults.")
	for _, r := range rows {
		w.series(r.labels, `failure_type="pgfault",scope="container"`, float64(r.Faults), r.Time)
		w.series(r.labels, `failure_type="pgfault",scope="hierarchy"`, float64(r.Faults), r.Time)
		w.series(r.labels, `failure_type="pgmajfault",scope="container"`, float64(r.MajorFaults), r.Time)
		w.series(r.labels, `failure_type="pgmajfault",scope="hierarchy"`, float64(r.MajorFaults), r.Time)
	}
	diskIO := func(name, help string, value func(cgroup.DiskUsage) uint64) {
		w.family(name, counter, help)
		for _, r := range rows {
			for _, disk := range r.Disks {
				w.series(r.labels, devices.label(disk.Device), float64(value(disk)), r.Time)
			}
		}
	}
	diskIO("container_fs_reads_total", "Reads from a device.", func(d cgroup.DiskUsage) uint64 { return d.Reads })
	diskIO("container_fs_writes_total", "Writes to a device.", func(d cgroup.DiskUsage) uint64 { return d.Writes })
	diskIO("container_fs_reads_bytes_total", "Bytes read from a device.", func(d cgroup.DiskUsage) uint64 { return d.ReadBytes })
	diskIO("container_fs_writes_bytes_total", "Bytes written to a device.", func(d cgroup.DiskUsage) uint64 { return d.WriteBytes })
	w.family("container_blkio_device_usage_total", counter, "Bytes read from and written to a device.")
	for _, r := range rows {
		for _, disk := range r.Disks {
			major, minor, _ := strings.Cut(disk.Device, ":")
			device := devices.label(disk.Device) + "," + labelSet("major", major, "minor", minor)
			w.series(r.labels, device+`,operation="Read"`, float64(disk.ReadBytes), r.Time)
			w.series(r.labels, device+`,operation="Write"`, float64(disk.WriteBytes), r.Time)
		}
	}
}

func (w *textWriter) network(rows []row) {
	labels := map[string]string{}
	direction := func(name string, first int) {
		for column, unit := range []string{inBytes: "bytes", inPackets: "packets", inErrors: "errors", inDrops: "packets_dropped"} {
			w.family("container_network_"+name+"_"+unit+"_total", counter, "A counter of a network interface.")
			for _, r := range rows {
				for _, iface := range r.interfaces {
					if labels[iface.name] == "" {
						labels[iface.name] = labelSet("interface", iface.name)
					}
					w.series(r.labels, labels[iface.name], float64(iface.columns[first+column]), r.Time)
				}
			}
		}
	}
	direction("receive", received)
	direction("transmit", transmitted)
}

func (w *textWriter) pressure(rows []row) {
	resource := func(name string, psi func(*row) *statsapi.PSIStats) {
		known := filterRows(rows, func(r *row) bool { return psi(r) != nil })
		w.each(known, "container_pressure_"+name+"_waiting_seconds_total", counter, "Time in which some task waited.", func(r *row) float64 { return float64(psi(r).Some.Total) / 1e6 })
		w.each(known, "container_pressure_"+name+"_stalled_seconds_total", counter, "Time in which every task waited.", func(r *row) float64 { return float64(psi(r).Full.Total) / 1e6 })
	}
	resource("cpu", func(r *row) *statsapi.PSIStats { return r.CPUPressure })
	resource("memory", func(r *row) *statsapi.PSIStats { return r.MemoryPressure })
	resource("io", func(r *row) *statsapi.PSIStats { return r.IOPressure })
}

// WriteResource writes /metrics/resource. It fails only before it has written anything.
func (s *Stats) WriteResource(ctx context.Context, w io.Writer) error {
	n, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	var r kernelfile.Reader
	defer r.Close()
	root, err := n.read(&r, n.root, readOptions{})
	if err != nil {
		return fmt.Errorf("read the node's usage: %w", err)
	}
	var pods, containers []row
	for _, usage := range s.readPods(ctx, n, &r, readOptions{maxAge: scrapeMaxAge}) {
		pod := usage.cgroups.pod
		if total := usage.total(); !total.empty() {
			pods = append(pods, row{sample: &total, labels: labelSet("namespace", pod.Namespace, "pod", pod.Name)})
		}
		for i, c := range usage.cgroups.containers {
			if !usage.containers[i].empty() {
				containers = append(containers, row{sample: &usage.containers[i], labels: labelSet("container", c.name, "namespace", pod.Namespace, "pod", pod.Name), started: c.started})
			}
		}
	}

	out := newTextWriter(w)
	usage := func(level string, rows []row) {
		out.each(rows, level+"_cpu_usage_seconds_total", counter, "CPU time used, in core-seconds.", func(r *row) float64 { return r.CPU.Seconds() })
		out.each(rows, level+"_memory_working_set_bytes", gauge, "Memory in use, less inactive cache.", func(r *row) float64 { return float64(r.WorkingSet()) })
		out.each(rows, level+"_swap_usage_bytes", gauge, "Swap in use.", func(r *row) float64 { return float64(r.Swap) })
	}
	usage("container", containers)
	out.startTimes(containers)
	out.each(filterRows(containers, func(r *row) bool { return r.limits.HasSwapLimit }), "container_swap_limit_bytes", gauge, "The limit on swap.", func(r *row) float64 { return float64(r.limits.Swap) })
	usage("node", []row{{sample: &root}})
	usage("pod", pods)
	out.family("resource_scrape_error", gauge, "Always 0: a scrape that fails has status 500.")
	out.series("", "", 0, time.Time{})
	_ = out.out.Flush() // It fails only if the client has disconnected.
	return nil
}
