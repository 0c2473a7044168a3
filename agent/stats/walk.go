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

// A tally adds up files. Each name of a file counts for its share, so that hard
// links count once without a list of them, whose size a pod would choose.
type tally struct{ bytes, inodes float64 }

func (t *tally) add(info fs.FileInfo) {
	stat, names := info.Sys().(*syscall.Stat_t), 1.0
	if !info.IsDir() && stat.Nlink > 1 {
		names = float64(stat.Nlink)
	}
	t.bytes += float64(stat.Blocks) * 512 / names
	t.inodes += 1 / names
}

func (t *tally) stats() statsapi.FsStats {
	return statsapi.FsStats{Time: metav1.Now(), UsedBytes: new(uint64(math.Round(t.bytes))), InodesUsed: new(uint64(math.Round(t.inodes)))}
}

// walk adds what a folder holds. It follows no link and enters no mount. It has no
// deadline, which would leave the same files uncounted each time; it reports as it goes.
func (t *tally) walk(ctx context.Context, dir string, countFolders bool, progress func(statsapi.FsStats)) error {
	if info, err := os.Lstat(dir); err != nil {
		return err
	} else if !info.IsDir() {
		return fmt.Errorf("%s is not a folder", dir)
	}
	var visited int
	before := t.inodes
	err := safepath.Walk(ctx, dir, func(_ *os.File, info fs.FileInfo) error {
		if countFolders || !info.IsDir() {
			t.add(info)
		}
		if visited++; visited%progressEvery != 0 {
			return nil
		}
		// A pod that keeps moving folders ahead of the walk would have it go on for ever.
		if room, err := statFS(dir); err == nil && *room.Inodes > 0 && t.inodes-before > 2*float64(*room.InodesUsed) {
			return errEndless
		}
		progress(t.stats())
		return nil
	})
	if err != nil {
		// Not wrapped: a file that vanished on the way does not mean that the folder did.
		return fmt.Errorf("only part of %s was counted: %v", dir, err)
	}
	return nil
}

// walkFiles adds up the few files in one of the agent's own folders.
func walkFiles(ctx context.Context, dir string) (statsapi.FsStats, error) {
	var sum tally
	err := sum.walk(ctx, dir, false, func(statsapi.FsStats) {})
	return sum.stats(), err
}

// walkTrees adds up files and folders that a pod fills as it likes. What has been
// counted so far stands as the figure of k, once it is more than the last one.
func (s *Stats) walkTrees(ctx context.Context, pod *podFiles, k key, paths ...string) (_ statsapi.FsStats, failed error) {
	var sum tally
	for _, path := range paths {
		info, err := os.Lstat(path)
		if err == nil && info.IsDir() {
			pod.walks <- struct{}{}
			err = sum.walk(ctx, path, true, func(partial statsapi.FsStats) { s.disk.raise(k, partial) })
			<-pod.walks
		} else if err == nil {
			sum.add(info)
		}
		failed = errors.Join(failed, err)
	}
	return sum.stats(), failed
}
