package stats

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"syscall"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/safepath"
)

const (
	// progressEvery is how many files a walk counts between two reports.
	progressEvery = 4096
	// walksPerPod is how many of a pod's folders are walked at a time, however many it has.
	walksPerPod = 2
)

var errEndless = errors.New("it is changed faster than it can be walked")

// A usageSum adds up files. A file with n hard links counts 1/n for each, so that it counts once
// without a set of inodes, which a pod could make arbitrarily large.
type usageSum struct{ bytes, inodes float64 }

func (s *usageSum) add(info fs.FileInfo) {
	stat, names := info.Sys().(*syscall.Stat_t), 1.0
	if !info.IsDir() && stat.Nlink > 1 {
		names = float64(stat.Nlink)
	}
	s.bytes += float64(stat.Blocks) * 512 / names
	s.inodes += 1 / names
}

func (s *usageSum) stats() statsapi.FsStats {
	return statsapi.FsStats{Time: metav1.Now(), UsedBytes: new(uint64(math.Round(s.bytes))), InodesUsed: new(uint64(math.Round(s.inodes)))}
}

// walk adds the contents of a folder. It follows no symlink and enters no mount. It has no deadline,
// which would leave the same files uncounted each time; instead it reports progress as it goes.
func (s *usageSum) walk(ctx context.Context, dir string, countFolders bool, progress func(statsapi.FsStats)) error {
	if info, err := os.Lstat(dir); err != nil {
		return err
	} else if !info.IsDir() {
		return fmt.Errorf("%s is not a folder", dir)
	}
	var visited int
	before := s.inodes
	err := safepath.Walk(ctx, dir, func(_ *os.File, info fs.FileInfo) error {
		if countFolders || !info.IsDir() {
			s.add(info)
		}
		if visited++; visited%progressEvery != 0 {
			return nil
		}
		// A pod that keeps moving folders ahead of the walk could make it endless.
		if filesystem, err := statFS(dir); err == nil && *filesystem.Inodes > 0 && s.inodes-before > 2*float64(*filesystem.InodesUsed) {
			return errEndless
		}
		progress(s.stats())
		return nil
	})
	if err != nil {
		// Not wrapped: ErrNotExist for a file that vanished during the walk must not be taken to mean the folder.
		return fmt.Errorf("only part of %s was counted: %v", dir, err)
	}
	return nil
}

// walkFiles adds up the few files in one of the agent's own folders.
func walkFiles(ctx context.Context, dir string) (statsapi.FsStats, error) {
	var sum usageSum
	err := sum.walk(ctx, dir, false, func(statsapi.FsStats) {})
	return sum.stats(), err
}

// walkTrees adds up files and folders whose contents a pod controls. While it runs, the partial
// sum is cached for k once it exceeds the last value.
func (s *Stats) walkTrees(ctx context.Context, pod *podDiskState, k diskKey, paths ...string) (_ statsapi.FsStats, failed error) {
	var sum usageSum
	for _, path := range paths {
		info, err := os.Lstat(path)
		if err == nil && info.IsDir() {
			pod.walks <- struct{}{}
			err = sum.walk(ctx, path, true, func(partial statsapi.FsStats) { s.disk.storePartial(k, partial) })
			<-pod.walks
		} else if err == nil {
			sum.add(info)
		}
		failed = errors.Join(failed, err)
	}
	return sum.stats(), failed
}
