package stats

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"keelson/cri"
)

// layerMaxAge is the age beyond which the runtime's count of a writable layer is not trusted.
const layerMaxAge = time.Minute

// runtimeInfo is what containerd and CRI-O add to a container's verbose status. CRI promises none of it.
type runtimeInfo struct {
	PID                      uint64
	Snapshotter, SnapshotKey string
	RuntimeSpec              struct{ Mounts []struct{ Source string } }
}

// runtimeInfo asks the runtime once for each container, and caches the reply.
func (s *Stats) runtimeInfo(ctx context.Context, pod *podDiskState, id string) (*runtimeInfo, error) {
	if known, ok := pod.infos.Load(id); ok {
		return known.(*runtimeInfo), nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	info := &runtimeInfo{}
	reply, err := s.options.Runtime.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: id, Verbose: true})
	if err != nil {
		return info, cri.IgnoreNotFound(err)
	}
	_ = json.Unmarshal([]byte(reply.GetInfo()["info"]), info) // Another runtime may return a different format, or nothing.
	pod.infos.Store(id, info)
	return info, nil
}

// measureLayer uses the runtime's count of a writable layer, and walks the layer if there is no recent one.
// containerd has none for a layer with a path longer than 4,096 bytes, and one large layer delays all its counts.
func (s *Stats) measureLayer(ctx context.Context, pod *podDiskState, k diskKey, c *cri.Container) (statsapi.FsStats, error) {
	call, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	used, err := s.runtimeLayerUsage(call, c)
	// A layer that has been counted has at least its folder's inode.
	if err != nil || ptr.Deref(used.InodesUsed, 0) > 0 && time.Since(used.Time.Time) < layerMaxAge {
		return used, cri.IgnoreNotFound(err)
	}
	info, err := s.runtimeInfo(call, pod, c.ID)
	if info.SnapshotKey == "" {
		return used, err
	}
	dir, err := s.options.UpperDir(call, info.Snapshotter, info.SnapshotKey)
	if dir == "" {
		return used, cri.IgnoreNotFound(err)
	}
	return s.walkTrees(ctx, pod, k, dir)
}

// runtimeLayerUsage asks for one container only: a list of all would wait for the slowest shim, even a frozen one.
func (s *Stats) runtimeLayerUsage(ctx context.Context, c *cri.Container) (statsapi.FsStats, error) {
	if c.Running() {
		reply, err := s.options.Runtime.ContainerStats(ctx, &rt.ContainerStatsRequest{ContainerId: c.ID})
		return fromRuntime(reply.GetStats().GetWritableLayer()), err
	}
	// containerd refuses ContainerStats for a container without a process.
	reply, err := s.options.Runtime.ListContainerStats(ctx, &rt.ListContainerStatsRequest{Filter: &rt.ContainerStatsFilter{Id: c.ID}})
	if len(reply.GetStats()) == 0 {
		return statsapi.FsStats{}, err
	}
	return fromRuntime(reply.GetStats()[0].GetWritableLayer()), err
}

// measureRuntimeFiles adds up what the runtime created on disk, outside the layer, and mounted into a container. For
// a key that names the container, these are the image's VOLUME folders; for its sandbox, resolv.conf and hostname.
func (s *Stats) measureRuntimeFiles(ctx context.Context, pod *podDiskState, k diskKey, containerID string) (statsapi.FsStats, error) {
	info, err := s.runtimeInfo(ctx, pod, containerID)
	if err != nil {
		return statsapi.FsStats{}, fmt.Errorf("ask the runtime for a container's mounts: %w", err)
	}
	var paths []string
	for _, mount := range info.RuntimeSpec.Mounts {
		if strings.Contains(mount.Source, "/"+k.name+"/") && onDisk(mount.Source) {
			paths = append(paths, mount.Source)
		}
	}
	return s.walkTrees(ctx, pod, k, paths...)
}

// onDisk reports false for tmpfs, such as /dev/shm and what a runtime keeps in /run.
func onDisk(path string) bool {
	var info unix.Statfs_t
	return unix.Statfs(path, &info) == nil && info.Type != unix.TMPFS_MAGIC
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
