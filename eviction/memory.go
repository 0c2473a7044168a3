package eviction

import (
	"bytes"
	"context"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/kernelfile"
)

func (e *Evictor) readMemory(ctx context.Context) (readings, error) {
	nodeDir, podsDir, err := e.node.Stats.MemoryCgroups(ctx)
	if err != nil {
		return nil, err
	}
	node, pods, err := e.node.Stats.Memory(ctx)
	if err != nil {
		return nil, err
	}
	all := readings{}
	add := func(signal Signal, stats *statsapi.MemoryStats, dir string) {
		if stats != nil && stats.AvailableBytes != nil {
			all[signal] = memoryReading(stats, readStat(dir))
		}
	}
	add(Memory, node, nodeDir)
	add(AllocatableMemory, pods, podsDir)
	return all, nil
}

// measure returns pods' figures. For a memory signal, a pod's working set leaves out its
// cache: evicting a pod for that would gain nothing that the kernel cannot take anyway.
func (e *Evictor) measure(ctx context.Context, signal Signal, r reading, pods []*v1.Pod) ([]statsapi.PodStats, error) {
	ctx, cancel := context.WithTimeout(ctx, statsTimeout)
	defer cancel()
	stats, err := e.node.Stats.Pods(ctx, pods)
	if err != nil || signal.resource() != v1.ResourceMemory {
		return stats, err
	}
	root, _, err := e.node.Stats.MemoryCgroups(ctx)
	for i, pod := range pods {
		if cgroup := e.node.PodCgroup(ctx, pod); err == nil && cgroup != "" && stats[i].Memory != nil {
			memory := *stats[i].Memory
			memory.WorkingSetBytes = new(uint64(inUse(&memory, readStat(filepath.Join(root, cgroup)), r.capacity)))
			stats[i].Memory = &memory
		}
	}
	return stats, err
}

// readStat returns nothing for a cgroup that has gone.
func readStat(dir string) []byte {
	var r kernelfile.Reader
	defer r.Close()
	_ = r.Enter(dir) // The read fails too.
	return r.Text("memory.stat")
}

func memoryReading(stats *statsapi.MemoryStats, memoryStat []byte) reading {
	capacity := number(stats.AvailableBytes) + workingSet(stats)
	return reading{available: max(0, capacity-inUse(stats, memoryStat, capacity)), capacity: capacity, charged: number(stats.UsageBytes)}
}

// inUse is a cgroup's usage without its page cache. The working set includes the cache's active
// half, which the kernel reclaims just as well. Mapped files, up to a tenth of the capacity,
// stay counted: programs are among them, and a node that drops those stalls.
func inUse(stats *statsapi.MemoryStats, memoryStat []byte, capacity int64) int64 {
	if len(memoryStat) == 0 {
		return workingSet(stats)
	}
	var active, inactive, mapped int64
	for key, rest := range kernelfile.Lines(memoryStat) {
		// In cgroup v1 the totals, which include child cgroups, come last and so prevail.
		switch n := int64(kernelfile.Number(rest)); string(bytes.TrimPrefix(key, []byte("total_"))) {
		case "active_file":
			active = n
		case "inactive_file":
			inactive = n
		case "mapped_file", "file_mapped":
			mapped = n
		}
	}
	// Both halves come from one reading, since pages move between them all the time.
	programs := min(mapped, capacity/10)
	return max(0, number(stats.UsageBytes)-inactive-max(0, active-programs))
}
