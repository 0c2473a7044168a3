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
const ephemeral = layer | logs | hostsFile | terminationLogs | runtimeFiles | localVolume | deletedFiles

// RefreshDisk measures these pods' ephemeral storage. A measurement that hangs or takes over five
// seconds keeps its cached value until it ends. A slow one is repeated less often.
func (s *Stats) RefreshDisk(ctx context.Context, pods []*v1.Pod) error {
	n, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	s.disk.refresh(ctx, slices.DeleteFunc(s.targets(n, s.locate(n, pods), ephemeral), s.disk.coolingDown), func(diskKind) time.Duration { return 0 })
	return ctx.Err()
}

// MeasureDisk measures these pods' ephemeral storage now, and waits for slow walks
// too: the volume that takes longest is the likeliest to have filled the disk.
func (s *Stats) MeasureDisk(ctx context.Context, pods []*v1.Pod) error {
	n, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	targets := s.targets(n, s.locate(n, pods), ephemeral)
	s.disk.refresh(ctx, targets, func(diskKind) time.Duration { return 0 })
	for _, t := range targets {
		if t.kind&(layer|runtimeFiles) == 0 { // Those may be waiting for the runtime.
			s.disk.await(ctx, t.diskKey)
		}
	}
	return ctx.Err()
}

func volumeKey(pod types.UID, v volumes.Usage) diskKey {
	switch {
	case v.Claim != "":
		return diskKey{pod, claimedVolume, v.Name}
	case v.Ephemeral:
		return diskKey{pod, localVolume, v.Name}
	default:
		return diskKey{pod, otherVolume, v.Name}
	}
}

// targets lists what to measure of these kinds in these pods, and drops the cache entries of removed containers.
func (s *Stats) targets(n *nodeCgroups, pods []*podCgroups, kinds diskKind) []target {
	var all []target
	add := func(k diskKey, timeout time.Duration, measure func(context.Context) (statsapi.FsStats, error)) {
		if k.kind&kinds != 0 {
			all = append(all, target{k, timeout, measure})
		}
	}
	for _, name := range []string{"images", "layers"} {
		add(diskKey{"", runtimeStore, name}, callTimeout, func(ctx context.Context) (statsapi.FsStats, error) {
			stores, err := s.imageFsInfo(ctx)
			if err != nil {
				return statsapi.FsStats{}, err
			} else if name == "layers" {
				return fromRuntime(stores.layers), nil
			}
			return fromRuntime(stores.images), nil
		})
	}
	uids := sets.New[types.UID]()
	for _, p := range pods {
		pod, uid := p.pod, p.pod.UID
		uids.Insert(uid)
		podDir := filepath.Join(s.options.RootDir, "pods", string(uid))
		hosts := diskKey{uid, hostsFile, "etc-hosts"}
		add(hosts, 0, func(ctx context.Context) (statsapi.FsStats, error) {
			return s.walkTrees(ctx, p.files, hosts, filepath.Join(podDir, hosts.name))
		})
		for c := range podspec.Containers(pod) {
			add(diskKey{uid, logs, c.Name}, 0, func(ctx context.Context) (statsapi.FsStats, error) {
				return walkFiles(ctx, filepath.Join(spec.PodLogDir(s.options.PodLogsDir, pod.Namespace, pod.Name, uid), c.Name))
			})
			add(diskKey{uid, terminationLogs, c.Name}, 0, func(ctx context.Context) (statsapi.FsStats, error) {
				return walkFiles(ctx, filepath.Join(podDir, "containers", c.Name))
			})
		}
		addRuntimeFiles := func(owner, containerID string) {
			k := diskKey{uid, runtimeFiles, owner}
			add(k, 0, func(ctx context.Context) (statsapi.FsStats, error) {
				return s.measureRuntimeFiles(ctx, p.files, k, containerID)
			})
		}
		for _, c := range p.instances {
			k := diskKey{uid, layer, c.ID}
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
				filesystem, _ := statFS(v.Dir) // Without it, only the capacity is missing.
				return *withCapacity(filesystem, &used), err
			})
		}
		add(diskKey{uid, deletedFiles, "deleted files"}, 0, func(context.Context) (statsapi.FsStats, error) {
			p.files.deleted.Store(new(s.findDeleted(n, p, mounted)))
			return statsapi.FsStats{}, nil
		})
	}
	s.disk.dropStale(uids, kinds&(layer|runtimeFiles), all)
	return all
}
