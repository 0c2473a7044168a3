package eviction

import (
	"cmp"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	podresource "k8s.io/component-helpers/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

type candidate struct {
	pod           *v1.Pod
	stats         statsapi.PodStats
	used, request int64
	priority      int32
}

func (c candidate) excess() int64 { return c.used - c.request }

func byUID(stats []statsapi.PodStats) map[types.UID]statsapi.PodStats {
	index := make(map[types.UID]statsapi.PodStats, len(stats))
	for _, s := range stats {
		index[types.UID(s.PodRef.UID)] = s
	}
	return index
}

// rank orders pods for eviction: those above their request first, then by lowest
// priority, then by most use above the request. PIDs skip the first rule. A pod
// without stats has not started, so it counts as using nothing.
func rank(signal Signal, obs observation, pods []*v1.Pod, stats []statsapi.PodStats) []candidate {
	index, name := byUID(stats), signal.resource()
	ranked := make([]candidate, len(pods))
	for i, pod := range pods {
		request := podresource.PodRequests(pod, podresource.PodResourcesOptions{})[name]
		ranked[i] = candidate{
			pod: pod, stats: index[pod.UID], used: podUsage(name, obs, pod, index[pod.UID]),
			request: request.Value(), priority: ptr.Deref(pod.Spec.Priority, 0),
		}
	}
	tier := func(c candidate) int {
		if name == pids || c.excess() > 0 {
			return 0
		}
		return 1
	}
	slices.SortFunc(ranked, func(a, b candidate) int {
		return cmp.Or(
			cmp.Compare(tier(a), tier(b)),
			cmp.Compare(a.priority, b.priority),
			cmp.Compare(b.excess(), a.excess()),
			cmp.Compare(a.pod.UID, b.pod.UID),
		)
	})
	return ranked
}

// podUsage returns a pod's usage of a resource. Of its files, only those on the observed file system count.
func podUsage(name v1.ResourceName, obs observation, pod *v1.Pod, stats statsapi.PodStats) (used int64) {
	switch name {
	case v1.ResourceMemory:
		return workingSet(stats.Memory)
	case pids:
		return int64Value(cmp.Or(stats.ProcessStats, &statsapi.ProcessStats{}).ProcessCount)
	}
	for _, c := range stats.Containers {
		used += containerUsage(name, obs, c)
	}
	for _, volume := range pod.Spec.Volumes {
		if obs.podFiles && onNodeDisk(volume) {
			used += fsUsage(name, volumeStats(stats, volume.Name))
		}
	}
	return used
}

func containerUsage(name v1.ResourceName, obs observation, c statsapi.ContainerStats) (used int64) {
	if name == v1.ResourceMemory {
		return workingSet(c.Memory)
	}
	if obs.layers {
		used += fsUsage(name, c.Rootfs)
	}
	if obs.podFiles {
		used += fsUsage(name, c.Logs)
	}
	return used
}

func workingSet(memory *statsapi.MemoryStats) int64 {
	return int64Value(cmp.Or(memory, &statsapi.MemoryStats{}).WorkingSetBytes)
}

func fsUsage(name v1.ResourceName, fs *statsapi.FsStats) int64 {
	switch {
	case fs == nil:
		return 0
	case name == inodes:
		return int64Value(fs.InodesUsed)
	}
	return int64Value(fs.UsedBytes)
}

func volumeStats(stats statsapi.PodStats, name string) *statsapi.FsStats {
	if i := slices.IndexFunc(stats.VolumeStats, func(v statsapi.VolumeStats) bool { return v.Name == name }); i >= 0 {
		return &stats.VolumeStats[i].FsStats
	}
	return nil
}

// onNodeDisk reports whether a volume takes space on nodefs that is freed with its pod.
func onNodeDisk(volume v1.Volume) bool {
	return volume.ConfigMap != nil || volume.EmptyDir != nil && volume.EmptyDir.Medium == v1.StorageMediumDefault
}

// minGracePeriod is the grace period for a hard disk threshold or a storage limit, and the minimum for a soft threshold.
const minGracePeriod = time.Second

// gracePeriod returns an evicted pod's grace period. Memory and PIDs can run out within a second, so their
// hard thresholds give none.
func gracePeriod(t threshold, pod *v1.Pod, maxGrace time.Duration) time.Duration {
	switch name := t.signal.resource(); {
	case t.hard() && (name == v1.ResourceMemory || name == pids):
		return 0
	case t.hard():
		return minGracePeriod
	}
	own := time.Duration(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, v1.DefaultTerminationGracePeriodSeconds)) * time.Second
	if maxGrace >= 0 {
		own = min(own, maxGrace)
	}
	return max(own, minGracePeriod)
}
