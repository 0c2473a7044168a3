package eviction

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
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
			// The root of cgroup v2 has this file only from Linux 5.8 on. Without it, the working set stands.
			text, _ := os.ReadFile(filepath.Join(dir, "memory.stat"))
			all[signal] = memoryReading(stats, string(text))
		}
	}
	add(Memory, node, nodeDir)
	add(AllocatableMemory, pods, podsDir)
	return all, nil
}

// memoryReading counts the page cache as available. The working set includes its
// active half, which the kernel reclaims just as well. Mapped files, up to a tenth of the
// capacity, stay counted as used: programs are among them, and a node that drops those stalls.
func memoryReading(stats *statsapi.MemoryStats, memoryStat string) reading {
	r := reading{available: number(stats.AvailableBytes), charged: number(stats.UsageBytes)}
	r.capacity = r.available + workingSet(stats)
	fields := map[string]int64{}
	for line := range strings.Lines(memoryStat) {
		// In cgroup v1 the totals, which include child cgroups, come last and so prevail.
		key, value, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "total_"), " ")
		switch key {
		case "active_file", "inactive_file", "mapped_file", "file_mapped":
			fields[key], _ = strconv.ParseInt(value, 10, 64)
		}
	}
	if len(fields) > 0 {
		// Both halves come from one reading, since pages move between them all the time.
		programs := min(fields["mapped_file"]+fields["file_mapped"], r.capacity/10)
		cache := fields["inactive_file"] + max(0, fields["active_file"]-programs)
		r.available = min(max(r.capacity-r.charged+cache, 0), r.capacity)
	}
	return r
}
