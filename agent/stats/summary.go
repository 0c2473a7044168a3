package stats

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/agent/cgroup"
	"keelson/internal/kernelfile"
)

// Summary returns the reply of /stats/summary. A brief one has only CPU and memory.
func (s *Stats) Summary(ctx context.Context, brief bool) (*statsapi.Summary, error) {
	m, err := s.cgroups(ctx)
	if err != nil {
		return nil, err
	}
	detail := cgroup.Pressure
	if !brief {
		detail |= cgroup.Processes
		s.want(ctx, everything)
	}
	var r kernelfile.Reader
	defer r.Close()
	root, err := m.read(&r, m.root, need{detail: cgroup.Pressure})
	if err != nil {
		return nil, fmt.Errorf("read the node's usage: %w", err)
	}
	whole := root.summary("", m.root.started)
	summary := &statsapi.Summary{
		Node: statsapi.NodeStats{NodeName: s.options.NodeName, StartTime: whole.StartTime, CPU: whole.CPU, Memory: whole.Memory, Swap: whole.Swap, IO: whole.IO},
		Pods: []statsapi.PodStats{},
	}
	node := &summary.Node
	for _, system := range m.system {
		started := system.started
		if system.name == statsapi.SystemContainerKubelet {
			started = s.started
		}
		if read, err := m.read(&r, system.place, need{detail: cgroup.Pressure}); err == nil {
			node.SystemContainers = append(node.SystemContainers, read.summary(system.name, started))
		}
	}
	if !brief {
		node.Network = networkSummary(s.links(&r, "self"))
		s.addHost(ctx, node)
	}
	for _, pod := range s.readPods(ctx, m, &r, need{detail: detail}) {
		stats := pod.summary()
		if !brief {
			sandbox, _ := m.read(&r, pod.places.sandbox.place, need{detail: cgroup.Processes})
			stats.Network = networkSummary(s.podLinks(&r, &sandbox, pod))
			s.addDisk(&stats, pod.places, node.Fs, node.Runtime.ContainerFs, false)
		}
		summary.Pods = append(summary.Pods, stats)
	}
	return summary, nil
}

// addHost adds the file systems and process IDs. One that cannot be read does not cost the caller all else.
func (s *Stats) addHost(ctx context.Context, node *statsapi.NodeStats) {
	ctx, cancel := context.WithTimeout(ctx, runtimePatience)
	defer cancel()
	nodefs, imagefs, containerfs, err := s.Filesystems(ctx)
	node.Fs, node.Runtime = nodefs, &statsapi.RuntimeStats{}
	if err != nil {
		slog.Debug("The summary lacks a file system", "err", err)
	} else {
		node.Runtime.ImageFs = within(imagefs, s.disk.get(key{"", store, "images"}))
		node.Runtime.ContainerFs = within(containerfs, s.disk.get(key{"", store, "layers"}))
	}
	if node.Rlimit, err = s.Rlimit(); err != nil {
		slog.Debug("The summary lacks the process IDs", "err", err)
	}
}

func (r *reading) memory() *statsapi.MemoryStats {
	working := r.WorkingSet()
	stats := &statsapi.MemoryStats{
		Time: metav1.NewTime(r.Time), UsageBytes: &r.Memory, WorkingSetBytes: &working, RSSBytes: &r.RSS,
		PageFaults: &r.Faults, MajorPageFaults: &r.MajorFaults, PSI: r.MemoryStall,
	}
	if limit := r.bounds.Memory; limit > 0 {
		stats.AvailableBytes = new(limit - min(limit, working))
	}
	return stats
}

func (r *reading) summary(name string, started time.Time) statsapi.ContainerStats {
	stats, at := statsapi.ContainerStats{Name: name, StartTime: metav1.NewTime(started)}, metav1.NewTime(r.Time)
	if r.Time.IsZero() {
		return stats
	}
	stats.CPU = &statsapi.CPUStats{Time: at, UsageNanoCores: &r.nanoCores, UsageCoreNanoSeconds: new(uint64(r.CPU)), PSI: r.CPUStall}
	stats.Memory, stats.Swap = r.memory(), &statsapi.SwapStats{Time: at, SwapUsageBytes: &r.Swap}
	if limit := r.bounds.Swap; r.bounds.SwapBounded {
		stats.Swap.SwapAvailableBytes = new(limit - min(limit, r.Swap))
	}
	if r.IOStall != nil {
		stats.IO = &statsapi.IOStats{Time: at, PSI: r.IOStall}
	}
	return stats
}

func (p *podReading) summary() statsapi.PodStats {
	pod, total := p.places.pod, p.total()
	whole := total.summary("", p.places.started)
	stats := statsapi.PodStats{
		PodRef:    statsapi.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: string(pod.UID)},
		StartTime: whole.StartTime, CPU: whole.CPU, Memory: whole.Memory, Swap: whole.Swap, IO: whole.IO,
		Containers: make([]statsapi.ContainerStats, len(p.containers)),
	}
	for i, c := range p.places.containers {
		read := &p.containers[i]
		if read.blank() {
			read = &reading{}
		}
		stats.Containers[i] = read.summary(c.name, c.started)
		if read.detail&cgroup.Processes != 0 {
			if stats.ProcessStats == nil {
				stats.ProcessStats = &statsapi.ProcessStats{ProcessCount: new(uint64)}
			}
			*stats.ProcessStats.ProcessCount += read.Processes
		}
	}
	return stats
}
