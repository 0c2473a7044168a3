package stats

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
)

// podDiskState is the state for measuring a pod's files. It outlives updates of the pod object.
type podDiskState struct {
	// walks is a semaphore that limits the pod's concurrent directory walks.
	walks chan struct{}
	// infos caches a *runtimeInfo by container ID.
	infos   sync.Map
	deleted atomic.Pointer[map[diskKey]*statsapi.FsStats]
}

// deletedUsage returns the result of the last search for deleted files. Only eviction keeps it up to date.
func (f *podDiskState) deletedUsage() map[diskKey]*statsapi.FsStats {
	return ptr.Deref(f.deleted.Load(), nil)
}

// withDeleted returns a function that adds a key's deleted files to its cached usage.
func (s *Stats) withDeleted(deleted map[diskKey]*statsapi.FsStats) func(diskKey) *statsapi.FsStats {
	return func(k diskKey) *statsapi.FsStats { return addUsage(s.disk.get(k), deleted[k]) }
}

// addDisk fills in a pod's disk usage from usageOf. Ephemeral storage is all that the pod has on the node's disks.
//
// With forEviction, the parts add up to that total: a container's Rootfs includes its runtimeFiles, its Logs
// include its termination messages, deleted files count toward their layer or volume, and a last container
// with no name has whatever belongs to no running container. Otherwise the fields mean what they do on stock.
func (s *Stats) addDisk(stats *statsapi.PodStats, pod *podCgroups, nodefs, containerfs *statsapi.FsStats, forEviction bool, usageOf func(diskKey) *statsapi.FsStats) {
	uid := pod.pod.UID
	get := func(k diskKind, name string) *statsapi.FsStats { return usageOf(diskKey{uid, k, name}) }
	var total *statsapi.FsStats
	count := func(used *statsapi.FsStats) *statsapi.FsStats {
		if total = addUsage(total, used); used != nil && total.Time.Before(&used.Time) {
			total.Time = used.Time
		}
		return used
	}

	for i, c := range pod.containers {
		rootfs, logged := count(get(layer, c.id)), count(get(logs, c.name))
		runtimeUsage, messageUsage := count(get(runtimeFiles, c.id)), count(get(terminationLogs, c.name))
		if forEviction && rootfs != nil {
			rootfs = addUsage(rootfs, runtimeUsage)
		}
		if forEviction {
			logged = addUsage(logged, messageUsage)
		}
		stats.Containers[i].Rootfs, stats.Containers[i].Logs = withCapacity(containerfs, rootfs), withCapacity(nodefs, logged)
	}
	rest := statsapi.ContainerStats{Logs: get(hostsFile, "etc-hosts")}
	for _, c := range pod.instances {
		if !slices.ContainsFunc(pod.containers, func(running containerCgroup) bool { return running.id == c.ID }) {
			rest.Rootfs = addUsage(addUsage(rest.Rootfs, get(layer, c.ID)), get(runtimeFiles, c.ID))
		}
	}
	for sandbox := range pod.sandboxes() {
		rest.Rootfs = addUsage(rest.Rootfs, get(runtimeFiles, sandbox))
	}
	for c := range podspec.Containers(pod.pod) {
		if !slices.ContainsFunc(pod.containers, func(running containerCgroup) bool { return running.name == c.Name }) {
			rest.Logs = addUsage(addUsage(rest.Logs, get(logs, c.Name)), get(terminationLogs, c.Name))
		}
	}
	if count(addUsage(rest.Rootfs, rest.Logs)) != nil && forEviction {
		stats.Containers = append(stats.Containers, rest)
	}

	for _, v := range s.options.Volumes(uid) {
		used := get(volumeKey(uid, v).kind, v.Name)
		if used == nil {
			continue
		}
		volume := statsapi.VolumeStats{Name: v.Name, FsStats: *used}
		if v.Claim != "" {
			volume.PVCRef = &statsapi.PVCReference{Name: v.Claim, Namespace: pod.pod.Namespace}
		} else if v.Ephemeral {
			count(used)
		}
		stats.VolumeStats = append(stats.VolumeStats, volume)
	}
	stats.EphemeralStorage = withCapacity(nodefs, total)
}

// addUsage returns a copy of a with b's bytes and inodes added. Either may be nil, for unknown.
func addUsage(a, b *statsapi.FsStats) *statsapi.FsStats {
	known := cmp.Or(a, b)
	if known == nil {
		return nil
	}
	sum := *known
	if a != nil && b != nil {
		sum.UsedBytes, sum.InodesUsed = new(ptr.Deref(a.UsedBytes, 0)+ptr.Deref(b.UsedBytes, 0)), new(ptr.Deref(a.InodesUsed, 0)+ptr.Deref(b.InodesUsed, 0))
	}
	return &sum
}
