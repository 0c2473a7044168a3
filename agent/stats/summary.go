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

// Summary returns the reply of /stats/summary. brief is its parameter only_cpu_and_memory.
func (s *Stats) Summary(ctx context.Context, brief bool) (*statsapi.Summary, error) {
	n, err := s.cgroups(ctx)
	if err != nil {
		return nil, err
	}
	metrics := cgroup.Pressure
	if !brief {
		metrics |= cgroup.Processes
		s.requestRefresh(ctx, summaryKinds)
	}
	var r kernelfile.Reader
	defer r.Close()
	root, err := n.read(&r, n.root, readOptions{metrics: cgroup.Pressure})
	if err != nil {
		return nil, fmt.Errorf("read the node's usage: %w", err)
	}
	s.excludeHugePages(&root)
	whole := root.summary("", n.root.started)
	summary := &statsapi.Summary{
		Node: statsapi.NodeStats{NodeName: s.options.NodeName, StartTime: whole.StartTime, CPU: whole.CPU, Memory: whole.Memory, Swap: whole.Swap, IO: whole.IO},
		Pods: []statsapi.PodStats{},
	}
	node := &summary.Node
	for _, system := range n.system {
		started := system.started
		if system.name == statsapi.SystemContainerKubelet {
			started = s.started
		}
		if usage, err := n.read(&r, system.cgroupInfo, readOptions{metrics: cgroup.Pressure}); err == nil {
			node.SystemContainers = append(node.SystemContainers, usage.summary(system.name, started))
		}
	}
	if !brief {
		node.Network = networkSummary(s.interfaces(&r, "self"))
		s.addHost(ctx, node)
	}
	pods := s.readPods(ctx, n, &r, readOptions{metrics: metrics})
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	for _, pod := range pods {
		stats := pod.summary()
		if !brief {
			sandbox, _ := n.read(&r, pod.cgroups.sandbox.cgroupInfo, readOptions{metrics: cgroup.Processes})
			stats.Network = networkSummary(s.podInterfaces(ctx, &r, &sandbox, pod))
			s.addDisk(&stats, pod.cgroups, node.Fs, node.Runtime.ContainerFs, false, s.disk.get)
		}
		summary.Pods = append(summary.Pods, stats)
	}
	return summary, nil
}

// addHost adds the file systems and the process IDs. It leaves out what it cannot read.
func (s *Stats) addHost(ctx context.Context, node *statsapi.NodeStats) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	nodefs, imagefs, containerfs, err := s.Filesystems(ctx)
	node.Fs, node.Runtime = nodefs, &statsapi.RuntimeStats{}
	if err != nil {
		slog.Debug("The summary lacks a file system", "err", err)
	} else {
		node.Runtime.ImageFs = withCapacity(imagefs, s.disk.get(diskKey{"", runtimeStore, "images"}))
		node.Runtime.ContainerFs = withCapacity(containerfs, s.disk.get(diskKey{"", runtimeStore, "layers"}))
	}
	if node.Rlimit, err = s.Rlimit(); err != nil {
		slog.Debug("The summary lacks the process IDs", "err", err)
	}
}

func (s *sample) memory() *statsapi.MemoryStats {
	working := s.WorkingSet()
	stats := &statsapi.MemoryStats{
		Time: metav1.NewTime(s.Time), UsageBytes: &s.Memory, WorkingSetBytes: &working, RSSBytes: &s.RSS,
		PageFaults: &s.Faults, MajorPageFaults: &s.MajorFaults, PSI: orNoStalls(s.MemoryPressure),
	}
	if limit := s.limits.Memory; limit > 0 {
		stats.AvailableBytes = new(limit - min(limit, working))
	}
	return stats
}

func (s *sample) summary(name string, started time.Time) statsapi.ContainerStats {
	stats, at := statsapi.ContainerStats{Name: name, StartTime: metav1.NewTime(started)}, metav1.NewTime(s.Time)
	if s.Time.IsZero() {
		return stats
	}
	stats.CPU = &statsapi.CPUStats{Time: at, UsageNanoCores: &s.nanoCores, UsageCoreNanoSeconds: new(uint64(s.CPU)), PSI: orNoStalls(s.CPUPressure)}
	stats.Memory, stats.Swap = s.memory(), &statsapi.SwapStats{Time: at, SwapUsageBytes: &s.Swap}
	if limit := s.limits.Swap; s.limits.HasSwapLimit {
		stats.Swap.SwapAvailableBytes = new(limit - min(limit, s.Swap))
	}
	stats.IO = &statsapi.IOStats{Time: at, PSI: orNoStalls(s.IOPressure)}
	return stats
}

// orNoStalls gives zeros where the kernel keeps no pressure figures, as stock's summary does.
func orNoStalls(psi *statsapi.PSIStats) *statsapi.PSIStats {
	if psi == nil {
		return &statsapi.PSIStats{}
	}
	return psi
}

func (p *podSample) summary() statsapi.PodStats {
	pod, total := p.cgroups.pod, p.total()
	whole := total.summary("", p.cgroups.started)
	stats := statsapi.PodStats{
		PodRef:    statsapi.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: string(pod.UID)},
		StartTime: whole.StartTime, CPU: whole.CPU, Memory: whole.Memory, Swap: whole.Swap, IO: whole.IO,
		Containers: make([]statsapi.ContainerStats, len(p.containers)),
	}
	for i, c := range p.cgroups.containers {
		usage := &p.containers[i]
		if usage.empty() {
			usage = &sample{}
		}
		stats.Containers[i] = usage.summary(c.name, c.started)
		if usage.metrics&cgroup.Processes != 0 {
			if stats.ProcessStats == nil {
				stats.ProcessStats = &statsapi.ProcessStats{ProcessCount: new(uint64)}
			}
			*stats.ProcessStats.ProcessCount += usage.Processes
		}
	}
	return stats
}
