package stats

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/cri"
	"keelson/volumes"
)

// Recount returns the disk usage to compare with the limits of a pod that seems to exceed them.
// It leaves out exited container instances, which the pod has no way to free.
//
// A file that was counted by a walk and deleted since is also in the deleted files, so it is counted twice.
// If over is true only with the deleted files, their layers and volumes are therefore measured again.
func (s *Stats) Recount(ctx context.Context, pod *v1.Pod, over func(statsapi.PodStats) bool) (statsapi.PodStats, error) {
	n, err := s.cgroups(ctx)
	if err != nil {
		return statsapi.PodStats{}, err
	}
	cgroups := s.locate(n, []*v1.Pod{pod})
	p := cgroups[0]
	// A container's instances share these folders, and some instances may just have been removed.
	s.disk.refresh(ctx, s.targets(n, cgroups, logs|terminationLogs), func(diskKind) time.Duration { return 0 })
	deleted := p.files.deletedUsage()
	if named := s.sumWithoutExited(p, s.disk.get); over(named) {
		return named, nil
	}
	if all := s.sumWithoutExited(p, s.withDeleted(deleted)); !over(all) {
		return all, nil
	}

	mounted, walked := s.options.Volumes(pod.UID), map[diskKey]*statsapi.FsStats{}
	for k := range deleted {
		walked[k] = s.measureUncached(ctx, p, k, mounted)
	}
	deletedAfter := s.findDeleted(n, p, mounted)
	return s.sumWithoutExited(p, func(k diskKey) *statsapi.FsStats {
		before, after := deleted[k], deletedAfter[k]
		if before == nil {
			return s.disk.get(k)
		}
		// A file that was deleted or linked during the walk is in only one of the two searches, so take the smaller.
		if after == nil || *after.UsedBytes < *before.UsedBytes {
			return addUsage(walked[k], after)
		}
		return addUsage(walked[k], before)
	}), nil
}

// measureUncached counts the files of a layer or a local volume without using the cache. It
// leaves out what it cannot count before ctx ends.
func (s *Stats) measureUncached(ctx context.Context, pod *podCgroups, k diskKey, mounted []volumes.Usage) *statsapi.FsStats {
	var dir string
	if i := slices.IndexFunc(mounted, func(v volumes.Usage) bool { return volumeKey(k.pod, v) == k }); i >= 0 {
		dir = mounted[i].Dir
	} else if info, _ := s.runtimeInfo(ctx, pod.files, k.name); info.SnapshotKey != "" {
		dir, _ = s.options.UpperDir(ctx, info.Snapshotter, info.SnapshotKey)
	}
	var sum usageSum
	if dir != "" {
		_ = sum.walk(ctx, dir, true, func(statsapi.FsStats) {})
	} else if i := slices.IndexFunc(pod.instances, func(c *cri.Container) bool { return c.ID == k.name }); i >= 0 {
		// The runtime does not say where the layer is. Use its own count if it made that for this call.
		asked := time.Now()
		if used, err := s.runtimeLayerUsage(ctx, pod.instances[i]); err == nil && !used.Time.Time.Before(asked) {
			return &used
		}
	}
	return new(sum.stats())
}

// sumWithoutExited adds up a pod's disk usage, except that of its exited container instances.
func (s *Stats) sumWithoutExited(pod *podCgroups, usageOf func(diskKey) *statsapi.FsStats) (stats statsapi.PodStats) {
	for _, c := range pod.containers {
		stats.Containers = append(stats.Containers, statsapi.ContainerStats{Name: c.name})
	}
	s.addDisk(&stats, pod, nil, nil, true, func(k diskKey) *statsapi.FsStats {
		if pod.onlyExited(k) {
			return nil
		}
		return usageOf(k)
	})
	return stats
}

// onlyExited reports whether a key belongs only to exited container instances.
func (p *podCgroups) onlyExited(k diskKey) bool {
	if k.kind&(logs|terminationLogs) != 0 {
		return runningInstance(p.instances, k.name) == nil
	}
	return k.kind&(layer|runtimeFiles) != 0 && slices.ContainsFunc(p.instances, func(c *cri.Container) bool { return c.ID == k.name && c.Exited() })
}
