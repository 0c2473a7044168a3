package stats

import (
	"slices"
	"sync"
	"sync/atomic"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/podspec"
)

// podFiles is what measuring a pod's files keeps from one version of the pod to the next.
type podFiles struct {
	// walks has a token for each walk under way.
	walks chan struct{}
	// infos has a *runtimeInfo for each container's ID.
	infos   sync.Map
	deleted atomic.Pointer[map[key]*statsapi.FsStats]
}

// addDisk adds what was last measured. Ephemeral storage is all that the pod has on the node's disks.
//
// For eviction, the parts add up to that. A container's Rootfs takes in what the runtime keeps beside its
// layer, and its Logs the termination messages; deleted files count where they were; and a last container,
// with no name, has all that belongs to none that runs. Otherwise the parts mean what they do on stock.
func (s *Stats) addDisk(stats *statsapi.PodStats, pod *podPlaces, nodefs, containerfs *statsapi.FsStats, forEviction bool) {
	// Only eviction keeps these up to date.
	var deleted map[key]*statsapi.FsStats
	if known := pod.files.deleted.Load(); known != nil && forEviction {
		deleted = *known
	}
	s.sumDisk(stats, pod, nodefs, containerfs, forEviction, func(k key) *statsapi.FsStats { return plus(s.disk.get(k), deleted[k]) })
}

// sumDisk is addDisk with the figures of the caller's choice.
func (s *Stats) sumDisk(stats *statsapi.PodStats, pod *podPlaces, nodefs, containerfs *statsapi.FsStats, forEviction bool, figures func(key) *statsapi.FsStats) {
	uid := pod.pod.UID
	get := func(k kind, name string) *statsapi.FsStats { return figures(key{uid, k, name}) }
	var total *statsapi.FsStats
	count := func(used *statsapi.FsStats) *statsapi.FsStats {
		if total = plus(total, used); used != nil && total.Time.Before(&used.Time) {
			total.Time = used.Time
		}
		return used
	}

	for i, c := range pod.containers {
		rootfs, logged := count(get(layer, c.id)), count(get(logs, c.name))
		beside, words := count(get(runtimeFiles, c.id)), count(get(messages, c.name))
		if forEviction && rootfs != nil {
			rootfs = plus(rootfs, beside)
		}
		if forEviction {
			logged = plus(logged, words)
		}
		stats.Containers[i].Rootfs, stats.Containers[i].Logs = within(containerfs, rootfs), within(nodefs, logged)
	}
	rest := statsapi.ContainerStats{Logs: get(hostsFile, "etc-hosts")}
	for _, c := range pod.held {
		if !slices.ContainsFunc(pod.containers, func(running containerPlace) bool { return running.id == c.ID }) {
			rest.Rootfs = plus(plus(rest.Rootfs, get(layer, c.ID)), get(runtimeFiles, c.ID))
		}
	}
	for sandbox := range pod.sandboxes() {
		rest.Rootfs = plus(rest.Rootfs, get(runtimeFiles, sandbox))
	}
	for c := range podspec.Containers(pod.pod) {
		if !slices.ContainsFunc(pod.containers, func(running containerPlace) bool { return running.name == c.Name }) {
			rest.Logs = plus(plus(rest.Logs, get(logs, c.Name)), get(messages, c.Name))
		}
	}
	if count(plus(rest.Rootfs, rest.Logs)) != nil && forEviction {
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
	stats.EphemeralStorage = within(nodefs, total)
}

// plus returns a copy of a with what b uses added. Either may be nil, for unknown.
func plus(a, b *statsapi.FsStats) *statsapi.FsStats {
	if a == nil {
		a, b = b, nil
	}
	if a == nil {
		return nil
	}
	sum := *a
	if b != nil {
		sum.UsedBytes, sum.InodesUsed = new(value(a.UsedBytes)+value(b.UsedBytes)), new(value(a.InodesUsed)+value(b.InodesUsed))
	}
	return &sum
}

func value(n *uint64) uint64 {
	if n == nil {
		return 0
	}
	return *n
}
