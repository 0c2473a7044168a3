package stats

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/volumes"
)

// ephemeral is what counts toward a pod's ephemeral storage.
const ephemeral = layer | logs | hostsFile | localVolume

// RefreshDisk measures these pods' ephemeral storage. A thing that hangs, or takes over five seconds,
// keeps its last figures until it is done. One that is costly to measure is measured less often.
func (s *Stats) RefreshDisk(ctx context.Context, pods []*v1.Pod) error {
	m, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	s.disk.refresh(ctx, slices.DeleteFunc(s.targets(s.locate(m, pods), ephemeral), s.disk.resting), func(kind) time.Duration { return 0 })
	return ctx.Err()
}

// MeasureDisk measures these pods' ephemeral storage now, and waits for slow walks
// too: the volume that takes longest is the likeliest to have filled the disk.
func (s *Stats) MeasureDisk(ctx context.Context, pods []*v1.Pod) error {
	m, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	targets := s.targets(s.locate(m, pods), ephemeral)
	s.disk.refresh(ctx, targets, func(kind) time.Duration { return 0 })
	for _, t := range targets {
		if t.kind != layer {
			s.disk.await(ctx, t.key)
		}
	}
	return ctx.Err()
}

func volumeKey(pod types.UID, v volumes.Usage) key {
	switch {
	case v.Claim != "":
		return key{pod, claimedVolume, v.Name}
	case v.Ephemeral:
		return key{pod, localVolume, v.Name}
	default:
		return key{pod, otherVolume, v.Name}
	}
}

// targets lists the things of some kinds in pods, and forgets the layers of containers that have ended.
func (s *Stats) targets(pods []*podPlaces, kinds kind) []target {
	var all []target
	add := func(k key, timeout time.Duration, measure func(context.Context) (statsapi.FsStats, error)) {
		if k.kind&kinds != 0 {
			all = append(all, target{k, timeout, measure})
		}
	}
	for _, name := range []string{"images", "layers"} {
		add(key{"", store, name}, callTimeout, func(ctx context.Context) (statsapi.FsStats, error) {
			usage, layers, err := s.askStores(ctx)
			if name == "layers" {
				usage = layers
			}
			return fromRuntime(usage), err
		})
	}
	uids := sets.New[types.UID]()
	for _, p := range pods {
		pod := p.pod
		uids.Insert(pod.UID)
		add(key{pod.UID, hostsFile, "etc-hosts"}, callTimeout, func(context.Context) (statsapi.FsStats, error) {
			var sum tally
			info, err := os.Lstat(filepath.Join(s.options.RootDir, "pods", string(pod.UID), "etc-hosts"))
			if err == nil {
				sum.add(info)
			}
			return sum.stats(), err
		})
		for _, c := range p.containers {
			// The list of all containers' figures would wait for the slowest shim, and so for a frozen one.
			add(key{pod.UID, layer, c.id}, callTimeout, func(ctx context.Context) (statsapi.FsStats, error) {
				reply, err := s.options.Runtime.ContainerStats(ctx, &rt.ContainerStatsRequest{ContainerId: c.id})
				return fromRuntime(reply.GetStats().GetWritableLayer()), cri.IgnoreNotFound(err)
			})
			add(key{pod.UID, logs, c.name}, walkTimeout, func(ctx context.Context) (statsapi.FsStats, error) {
				return walk(ctx, filepath.Join(spec.PodLogDir(s.options.PodLogsDir, pod.Namespace, pod.Name, pod.UID), c.name), false)
			})
		}
		for _, v := range s.options.Volumes(pod.UID) {
			if v.Measure != nil {
				add(volumeKey(pod.UID, v), callTimeout, v.Measure)
				continue
			}
			add(volumeKey(pod.UID, v), walkTimeout, func(ctx context.Context) (statsapi.FsStats, error) {
				used, err := walk(ctx, v.Dir, true)
				room, _ := statFS(v.Dir) // Without it, only the capacity is missing.
				return *within(room, &used), err
			})
		}
	}
	if kinds&layer != 0 {
		s.disk.drop(uids, layer, all)
	}
	return all
}

func fromRuntime(usage *rt.FilesystemUsage) statsapi.FsStats {
	if usage.GetUsedBytes() == nil {
		return statsapi.FsStats{}
	}
	stats := statsapi.FsStats{Time: metav1.Now(), UsedBytes: new(usage.GetUsedBytes().GetValue()), InodesUsed: new(usage.GetInodesUsed().GetValue())}
	if at := usage.GetTimestamp(); at > 0 {
		stats.Time.Time = time.Unix(0, at)
	}
	return stats
}
