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

// Recount returns the disk figures to hold against a pod that seems to be over a limit.
// They leave out its ended runs, which the pod has no way to free.
//
// A file that was counted and has been deleted since is in two of the last figures. So if over
// holds only with the deleted files, the places that they were in are measured again.
func (s *Stats) Recount(ctx context.Context, pod *v1.Pod, over func(statsapi.PodStats) bool) (statsapi.PodStats, error) {
	m, err := s.cgroups(ctx)
	if err != nil {
		return statsapi.PodStats{}, err
	}
	places := s.locate(m, []*v1.Pod{pod})
	p := places[0]
	// A container's runs share these folders, and some may just have been removed.
	s.disk.refresh(ctx, s.targets(m, places, logs|messages), func(kind) time.Duration { return 0 })
	var deleted map[key]*statsapi.FsStats
	if known := p.files.deleted.Load(); known != nil {
		deleted = *known
	}
	if named := s.sumLive(p, s.disk.get); over(named) {
		return named, nil
	}
	if all := s.sumLive(p, func(k key) *statsapi.FsStats { return plus(s.disk.get(k), deleted[k]) }); !over(all) {
		return all, nil
	}

	mounted, walked := s.options.Volumes(pod.UID), map[key]*statsapi.FsStats{}
	for k := range deleted {
		walked[k] = s.countNow(ctx, p, k, mounted)
	}
	still := s.findDeleted(m, p, mounted)
	return s.sumLive(p, func(k key) *statsapi.FsStats {
		before, after := deleted[k], still[k]
		if before == nil {
			return s.disk.get(k)
		}
		// A file that lost its name during the walk, or got one, is in only one of the two searches.
		if after == nil || *after.UsedBytes < *before.UsedBytes {
			return plus(walked[k], after)
		}
		return plus(walked[k], before)
	}), nil
}

// countNow counts the named files of a layer or a local volume, and uses no earlier figure.
// What it cannot count, or not in time, it leaves out.
func (s *Stats) countNow(ctx context.Context, pod *podPlaces, k key, mounted []volumes.Usage) *statsapi.FsStats {
	var dir string
	if i := slices.IndexFunc(mounted, func(v volumes.Usage) bool { return volumeKey(k.pod, v) == k }); i >= 0 {
		dir = mounted[i].Dir
	} else if info, _ := s.runtimeInfo(ctx, pod.files, k.name); info.SnapshotKey != "" {
		dir, _ = s.options.UpperDir(ctx, info.Snapshotter, info.SnapshotKey)
	}
	var sum tally
	if dir != "" {
		_ = sum.walk(ctx, dir, true, func(statsapi.FsStats) {})
	} else if i := slices.IndexFunc(pod.held, func(c *cri.Container) bool { return c.ID == k.name }); i >= 0 {
		// A runtime that does not say where the layer is may count it when asked.
		asked := time.Now()
		if used, err := s.askLayer(ctx, pod.held[i]); err == nil && !used.Time.Time.Before(asked) {
			return &used
		}
	}
	return new(sum.stats())
}

// sumLive adds up the figures of all but a pod's ended runs.
func (s *Stats) sumLive(pod *podPlaces, figures func(key) *statsapi.FsStats) (stats statsapi.PodStats) {
	for _, c := range pod.containers {
		stats.Containers = append(stats.Containers, statsapi.ContainerStats{Name: c.name})
	}
	s.sumDisk(&stats, pod, nil, nil, true, func(k key) *statsapi.FsStats {
		if pod.ended(k) {
			return nil
		}
		return figures(k)
	})
	return stats
}

// ended reports whether only ended runs hold a thing.
func (p *podPlaces) ended(k key) bool {
	if k.kind&(logs|messages) != 0 {
		return runningRun(p.held, k.name) == nil
	}
	return k.kind&(layer|runtimeFiles) != 0 && slices.ContainsFunc(p.held, func(c *cri.Container) bool { return c.ID == k.name && c.Exited() })
}
