package stats

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/cri"
)

// Recount returns the disk figures to hold against a pod that seems to be over a limit.
// They leave out its ended runs, which the pod has no way to free.
func (s *Stats) Recount(ctx context.Context, pod *v1.Pod) (statsapi.PodStats, error) {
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
	return s.sumLive(p, func(k key) *statsapi.FsStats { return plus(s.disk.get(k), deleted[k]) }), nil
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
