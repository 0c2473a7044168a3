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
	"keelson/internal/wake"
	"keelson/volumes"
)

const (
	// containerPeriod is how long the disk usage of writable layers and logs is cached.
	containerPeriod = 30 * time.Second
	// After idleAfter without a request, the next request waits up to idleWait for fresh values.
	idleAfter, idleWait = 5 * time.Minute, time.Second
)

// requestRefresh asks Run to measure these kinds. It waits only if nobody has asked for them in idleAfter.
func (s *Stats) requestRefresh(ctx context.Context, kinds diskKind) {
	if s.options.VolumePeriod < 0 {
		kinds &^= anyVolume
	}
	s.mu.Lock()
	s.requestedKinds |= kinds
	done, wasIdle := s.refreshed, time.Since(s.lastRequest[kinds]) > idleAfter
	s.lastRequest[kinds] = time.Now()
	s.mu.Unlock()
	s.requested.Send()
	if wasIdle {
		wake.Sleep(ctx, idleWait, done)
	}
}

// Run measures disk usage whenever a request finds the cached values too old, until ctx ends.
func (s *Stats) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.requested:
		}
		s.mu.Lock()
		kinds, done := s.requestedKinds, s.refreshed
		s.requestedKinds, s.refreshed = 0, make(chan struct{})
		s.mu.Unlock()
		if n, err := s.cgroups(ctx); err == nil {
			s.disk.refresh(ctx, s.targets(n, s.runningPods(n), kinds), func(k diskKind) time.Duration {
				if k&anyVolume != 0 {
					return s.options.VolumePeriod
				}
				return containerPeriod
			})
		}
		close(done)
	}
}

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
	uids, current := sets.New[types.UID](), sets.New[diskKey]()
	add := func(k diskKey, measure func(context.Context) (statsapi.FsStats, error)) {
		if k.kind&kinds != 0 {
			all = append(all, target{k, measure})
			current.Insert(k)
		}
	}
	for _, name := range []string{"images", "layers"} {
		add(diskKey{"", runtimeStore, name}, func(ctx context.Context) (statsapi.FsStats, error) {
			stores, err := s.imageFsInfo(ctx)
			return fromRuntime(stores[name]), err
		})
	}
	for _, p := range pods {
		pod, uid := p.pod, p.pod.UID
		uids.Insert(uid)
		podDir := filepath.Join(s.options.RootDir, "pods", string(uid))
		hosts := diskKey{uid, hostsFile, "etc-hosts"}
		add(hosts, func(ctx context.Context) (statsapi.FsStats, error) {
			return s.walkTrees(ctx, p.files, hosts, filepath.Join(podDir, hosts.name))
		})
		for c := range podspec.Containers(pod) {
			add(diskKey{uid, logs, c.Name}, func(ctx context.Context) (statsapi.FsStats, error) {
				return walkFiles(ctx, filepath.Join(spec.PodLogDir(s.options.PodLogsDir, pod.Namespace, pod.Name, uid), c.Name))
			})
			add(diskKey{uid, terminationLogs, c.Name}, func(ctx context.Context) (statsapi.FsStats, error) {
				return walkFiles(ctx, filepath.Join(podDir, "containers", c.Name))
			})
		}
		addRuntimeFiles := func(owner, containerID string) {
			k := diskKey{uid, runtimeFiles, owner}
			add(k, func(ctx context.Context) (statsapi.FsStats, error) {
				return s.measureRuntimeFiles(ctx, p.files, k, containerID)
			})
		}
		for _, c := range p.instances {
			k := diskKey{uid, layer, c.ID}
			add(k, func(ctx context.Context) (statsapi.FsStats, error) { return s.measureLayer(ctx, p.files, k, c) })
			addRuntimeFiles(c.ID, c.ID)
		}
		for sandbox, containerID := range p.sandboxes() {
			addRuntimeFiles(sandbox, containerID)
		}
		mounted := s.options.Volumes(uid)
		for _, v := range mounted {
			k := volumeKey(uid, v)
			add(k, func(ctx context.Context) (statsapi.FsStats, error) {
				if v.Measure != nil {
					ctx, cancel := context.WithTimeout(ctx, callTimeout)
					defer cancel()
					return v.Measure(ctx)
				}
				used, err := s.walkTrees(ctx, p.files, k, v.Dir)
				filesystem, _ := statFS(v.Dir) // Without it, only the capacity is missing.
				return *withCapacity(filesystem.FsStats, &used), err
			})
		}
		add(diskKey{uid, deletedFiles, "deleted files"}, func(context.Context) (statsapi.FsStats, error) {
			p.files.deleted.Store(new(s.findDeleted(n, p, mounted)))
			return statsapi.FsStats{}, nil
		})
	}
	s.disk.drop(func(k diskKey) bool {
		return k.kind&kinds&(layer|runtimeFiles) != 0 && uids.Has(k.pod) && !current.Has(k)
	})
	return all
}
