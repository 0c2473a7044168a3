package stats

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/volumes"
)

// ephemeral is what counts toward a pod's ephemeral storage.
const ephemeral = layer | logs | hostsFile | messages | runtimeFiles | localVolume | deletedFiles

// RefreshDisk measures these pods' ephemeral storage. A thing that hangs, or takes over five seconds,
// keeps its last figures until it is done. One that is costly to measure is measured less often.
func (s *Stats) RefreshDisk(ctx context.Context, pods []*v1.Pod) error {
	m, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	s.disk.refresh(ctx, slices.DeleteFunc(s.targets(m, s.locate(m, pods), ephemeral), s.disk.resting), func(kind) time.Duration { return 0 })
	return ctx.Err()
}

// MeasureDisk measures these pods' ephemeral storage now, and waits for slow walks
// too: the volume that takes longest is the likeliest to have filled the disk.
func (s *Stats) MeasureDisk(ctx context.Context, pods []*v1.Pod) error {
	m, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	targets := s.targets(m, s.locate(m, pods), ephemeral)
	s.disk.refresh(ctx, targets, func(kind) time.Duration { return 0 })
	for _, t := range targets {
		if t.kind&(layer|runtimeFiles) == 0 { // Those may be waiting for the runtime.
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

// targets lists the things of some kinds in pods, and forgets those of containers that have been removed.
func (s *Stats) targets(m *machine, pods []*podPlaces, kinds kind) []target {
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
		pod, uid := p.pod, p.pod.UID
		uids.Insert(uid)
		home := filepath.Join(s.options.RootDir, "pods", string(uid))
		hosts := key{uid, hostsFile, "etc-hosts"}
		add(hosts, 0, func(ctx context.Context) (statsapi.FsStats, error) {
			return s.walkTrees(ctx, p.files, hosts, filepath.Join(home, hosts.name))
		})
		for c := range podspec.Containers(pod) {
			add(key{uid, logs, c.Name}, 0, func(ctx context.Context) (statsapi.FsStats, error) {
				return walkFiles(ctx, filepath.Join(spec.PodLogDir(s.options.PodLogsDir, pod.Namespace, pod.Name, uid), c.Name))
			})
			add(key{uid, messages, c.Name}, 0, func(ctx context.Context) (statsapi.FsStats, error) {
				return walkFiles(ctx, filepath.Join(home, "containers", c.Name))
			})
		}
		addRuntimeFiles := func(owner, containerID string) {
			k := key{uid, runtimeFiles, owner}
			add(k, 0, func(ctx context.Context) (statsapi.FsStats, error) {
				return s.measureRuntimeFiles(ctx, p.files, k, containerID)
			})
		}
		for _, c := range p.held {
			k := key{uid, layer, c.ID}
			add(k, 0, func(ctx context.Context) (statsapi.FsStats, error) { return s.measureLayer(ctx, p.files, k, c) })
			addRuntimeFiles(c.ID, c.ID)
		}
		for sandbox, containerID := range p.sandboxes() {
			addRuntimeFiles(sandbox, containerID)
		}
		mounted := s.options.Volumes(uid)
		for _, v := range mounted {
			k := volumeKey(uid, v)
			if v.Measure != nil {
				add(k, callTimeout, v.Measure)
				continue
			}
			add(k, 0, func(ctx context.Context) (statsapi.FsStats, error) {
				used, err := s.walkTrees(ctx, p.files, k, v.Dir)
				room, _ := statFS(v.Dir) // Without it, only the capacity is missing.
				return *within(room, &used), err
			})
		}
		add(key{uid, deletedFiles, "deleted files"}, 0, func(context.Context) (statsapi.FsStats, error) {
			p.files.deleted.Store(new(s.findDeleted(m, p, mounted)))
			return statsapi.FsStats{}, nil
		})
	}
	s.disk.drop(uids, kinds&(layer|runtimeFiles), all)
	return all
}
