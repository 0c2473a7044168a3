package stats

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"keelson/internal/kernelfile"
)

func (s *Stats) bootTime() time.Time {
	var r kernelfile.Reader
	defer r.Close()
	if r.Enter(s.proc) != nil {
		return s.started
	}
	return time.Unix(int64(kernelfile.Field(r.Text("stat"), "btime")), 0)
}

// Rlimit returns how many process IDs the machine has, and how many are taken.
func (s *Stats) Rlimit() (*statsapi.RlimitStats, error) {
	var r kernelfile.Reader
	defer r.Close()
	if err := r.Enter(s.proc); err != nil {
		return nil, err
	}
	limit := r.Number("sys/kernel/pid_max")
	if threads := r.Number("sys/kernel/threads-max"); threads > 0 {
		limit = min(limit, threads)
	}
	// The fourth field of loadavg is "running/existing" tasks.
	_, tasks, found := bytes.Cut(r.Text("loadavg"), []byte{'/'})
	if limit == 0 || !found {
		return nil, fmt.Errorf("cannot read sys/kernel/pid_max and loadavg in %s", s.proc)
	}
	return &statsapi.RlimitStats{Time: metav1.Now(), MaxPID: new(int64(limit)), NumOfRunningProcesses: new(int64(kernelfile.Number(tasks)))}, nil
}

// runtimeStores are the runtime's folders of "images" and of writable "layers", with its count of each.
type runtimeStores map[string]*rt.FilesystemUsage

// imageFsInfo asks the runtime for its stores, and caches the reply for their folders.
func (s *Stats) imageFsInfo(ctx context.Context) (runtimeStores, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := s.options.Runtime.ImageFsInfo(ctx, &rt.ImageFsInfoRequest{})
	if err != nil {
		return nil, fmt.Errorf("ask the runtime where it keeps images: %w", err)
	}
	images, layers := reply.GetImageFilesystems(), reply.GetContainerFilesystems()
	if len(images) == 0 {
		return nil, errors.New("the runtime names no file system for images")
	}
	if len(layers) == 0 {
		layers = images
	}
	stores := runtimeStores{"images": images[0], "layers": layers[0]}
	s.stores.Store(&stores)
	return stores, nil
}

// A filesystem is the identity and the usage of the file system that holds a folder.
type filesystem struct {
	device uint64
	// btrfsID is zero on any other file system.
	btrfsID int32
	*statsapi.FsStats
}

// btrfsID tells one btrfs from another. Subvolumes share their space, but each has its own device
// number and its own second half of the file system ID.
func btrfsID(info *unix.Statfs_t) int32 {
	if uint32(info.Type) != unix.BTRFS_SUPER_MAGIC {
		return 0
	}
	return info.Fsid.Val[0]
}

func (f filesystem) sameAs(other filesystem) bool {
	return f.device == other.device || f.btrfsID != 0 && f.btrfsID == other.btrfsID
}

// filesystems returns nodefs, imagefs and containerfs, in that order. It stops at the first error.
func (s *Stats) filesystems(ctx context.Context) (all [3]filesystem, err error) {
	find := func(i int, dir string) error {
		var info unix.Stat_t
		if err := unix.Stat(dir, &info); err != nil {
			return &fs.PathError{Op: "stat", Path: dir, Err: err}
		}
		found, err := statFS(dir)
		if err == nil {
			all[i], all[i].device = found, info.Dev
			all[i] = all[slices.IndexFunc(all[:], all[i].sameAs)]
		}
		return err
	}
	if err := find(0, s.options.RootDir); err != nil {
		return all, err
	}
	stores := ptr.Deref(s.stores.Load(), nil)
	if stores == nil {
		if stores, err = s.imageFsInfo(ctx); err != nil {
			return all, err
		}
	}
	if err = find(1, stores["images"].GetFsId().GetMountpoint()); err == nil {
		err = find(2, stores["layers"].GetFsId().GetMountpoint())
	}
	if err != nil {
		s.stores.Store(nil) // The runtime may have moved them.
	}
	return all, err
}

// Filesystems returns the usage of the file systems that hold the root folder, the images and the writable layers.
// Two that are one file system are the same pointer. With an error, it still returns those that it could read.
func (s *Stats) Filesystems(ctx context.Context) (nodefs, imagefs, containerfs *statsapi.FsStats, err error) {
	all, err := s.filesystems(ctx)
	return all[0].FsStats, all[1].FsStats, all[2].FsStats, err
}

// statFS describes the file system that holds a folder, except for its device number.
func statFS(dir string) (filesystem, error) {
	var info unix.Statfs_t
	if err := unix.Statfs(dir, &info); err != nil {
		return filesystem{}, &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	block := uint64(info.Frsize)
	return filesystem{btrfsID: btrfsID(&info), FsStats: &statsapi.FsStats{
		Time: metav1.Now(), CapacityBytes: new(info.Blocks * block), AvailableBytes: new(info.Bavail * block), UsedBytes: new((info.Blocks - info.Bfree) * block),
		Inodes: new(info.Files), InodesFree: new(info.Ffree), InodesUsed: new(info.Files - info.Ffree),
	}}, nil
}

// withCapacity combines the usage in used with the capacity and the free space of the file system that holds it.
func withCapacity(filesystem, used *statsapi.FsStats) *statsapi.FsStats {
	stats := ptr.Deref(filesystem, statsapi.FsStats{})
	stats.UsedBytes, stats.InodesUsed = nil, nil
	if used != nil {
		stats.Time, stats.UsedBytes, stats.InodesUsed = used.Time, used.UsedBytes, used.InodesUsed
	}
	return &stats
}
