package eviction

import (
	"bytes"
	"context"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/kernelfile"
)

func (e *Evictor) readMemory(ctx context.Context) (observations, error) {
	nodeDir, podsDir, err := e.node.Stats.MemoryCgroups(ctx)
	if err != nil {
		return nil, err
	}
	node, pods, err := e.node.Stats.Memory(ctx)
	if err != nil {
		return nil, err
	}
	all := observations{}
	add := func(signal Signal, stats *statsapi.MemoryStats, dir string) {
		if stats != nil && stats.AvailableBytes != nil {
			all[signal] = memoryObservation(stats, readStat(dir))
		}
	}
	add(Memory, node, nodeDir)
	add(AllocatableMemory, pods, podsDir)
	return all, nil
}

// podStats returns the stats of pods. For a memory signal, a pod's working set leaves out its page cache,
// which the kernel can reclaim without an eviction.
func (e *Evictor) podStats(ctx context.Context, signal Signal, obs observation, pods []*v1.Pod) ([]statsapi.PodStats, error) {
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
			memory.WorkingSetBytes = new(uint64(inUse(&memory, readStat(filepath.Join(root, cgroup)), obs.capacity)))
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

func memoryObservation(stats *statsapi.MemoryStats, memoryStat []byte) observation {
	capacity := int64Value(stats.AvailableBytes) + workingSet(stats)
	return observation{available: max(0, capacity-inUse(stats, memoryStat, capacity)), capacity: capacity, usage: int64Value(stats.UsageBytes)}
}

// inUse returns a cgroup's usage without its page cache. The working set includes active file pages, which the
// kernel can reclaim too. Mapped files stay counted, up to a tenth of the capacity: they include executables,
// and a node that drops those thrashes.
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
	// Active and inactive pages come from one read of memory.stat, since pages move between the lists all the time.
	keptMapped := min(mapped, capacity/10)
	return max(0, int64Value(stats.UsageBytes)-inactive-max(0, active-keptMapped))
}
