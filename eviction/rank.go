package eviction

import (
	"cmp"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	podresource "k8s.io/component-helpers/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/podspec"
)

// A candidate is a pod, and its part in one signal.
type candidate struct {
	pod           *v1.Pod
	stats         statsapi.PodStats
	used, request int64
	priority      int32
}

func (c candidate) excess() int64 { return c.used - c.request }

// evictable drops the critical pods, and those that have ended and only wait for their release.
func evictable(pods []*v1.Pod) []*v1.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod *v1.Pod) bool {
		return podspec.IsCritical(pod) || podspec.IsTerminal(pod.Status.Phase)
	})
}

func byUID(stats []statsapi.PodStats) map[types.UID]statsapi.PodStats {
	index := make(map[types.UID]statsapi.PodStats, len(stats))
	for _, s := range stats {
		index[types.UID(s.PodRef.UID)] = s
	}
	return index
}

// rank orders pods for eviction: those above their request first, then by lowest
// priority, then by most use above the request. PIDs skip the first rule. A pod
// without figures has not started, so it counts as using nothing.
func rank(signal Signal, r reading, pods []*v1.Pod, stats []statsapi.PodStats) []candidate {
	index, name := byUID(stats), signal.resource()
	ranked := make([]candidate, len(pods))
	for i, pod := range pods {
		request := podresource.PodRequests(pod, podresource.PodResourcesOptions{})[name]
		ranked[i] = candidate{
			pod: pod, stats: index[pod.UID], used: podUse(name, r, pod, index[pod.UID]),
			request: request.Value(), priority: *cmp.Or(pod.Spec.Priority, new(int32)),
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

// podUse counts, of a pod's files, only those on the file system that was read.
func podUse(name v1.ResourceName, r reading, pod *v1.Pod, stats statsapi.PodStats) (used int64) {
	switch name {
	case v1.ResourceMemory:
		return workingSet(stats.Memory)
	case pids:
		return number(cmp.Or(stats.ProcessStats, &statsapi.ProcessStats{}).ProcessCount)
	}
	for _, c := range stats.Containers {
		used += containerUse(name, r, c)
	}
	for _, volume := range pod.Spec.Volumes {
		if r.podFiles && onNodeDisk(volume) {
			used += fileUse(name, volumeStats(stats, volume.Name))
		}
	}
	return used
}

func containerUse(name v1.ResourceName, r reading, c statsapi.ContainerStats) (used int64) {
	if name == v1.ResourceMemory {
		return workingSet(c.Memory)
	}
	if r.layers {
		used += fileUse(name, c.Rootfs)
	}
	if r.podFiles {
		used += fileUse(name, c.Logs)
	}
	return used
}

func workingSet(memory *statsapi.MemoryStats) int64 {
	return number(cmp.Or(memory, &statsapi.MemoryStats{}).WorkingSetBytes)
}

func fileUse(name v1.ResourceName, fs *statsapi.FsStats) int64 {
	switch {
	case fs == nil:
		return 0
	case name == inodes:
		return number(fs.InodesUsed)
	}
	return number(fs.UsedBytes)
}

func volumeStats(stats statsapi.PodStats, name string) *statsapi.FsStats {
	for _, volume := range stats.VolumeStats {
		if volume.Name == name {
			return &volume.FsStats
		}
	}
	return nil
}

// onNodeDisk reports whether a volume takes space on nodefs that goes with its pod.
func onNodeDisk(volume v1.Volume) bool {
	return volume.ConfigMap != nil || volume.EmptyDir != nil && volume.EmptyDir.Medium == v1.StorageMediumDefault
}

// briefGrace is what a pod gets when its files are the trouble, and the least after a soft threshold.
const briefGrace = time.Second

// podGrace is how long an evicted pod has to stop. Memory and PIDs can run out within a second, so those get none.
func podGrace(t threshold, pod *v1.Pod, most time.Duration) time.Duration {
	switch name := t.signal.resource(); {
	case t.hard() && (name == v1.ResourceMemory || name == pids):
		return 0
	case t.hard():
		return briefGrace
	}
	own := time.Duration(*cmp.Or(pod.Spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds)))) * time.Second
	if most >= 0 {
		own = min(own, most)
	}
	return max(own, briefGrace)
}
