package stats

import (
	"context"
	"fmt"
	"io/fs"
	"math"
	"os"
	"syscall"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/internal/safepath"
)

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

// walk adds up what a folder holds. It follows no link and enters no mount.
func walk(ctx context.Context, dir string, countFolders bool) (statsapi.FsStats, error) {
	if info, err := os.Lstat(dir); err != nil {
		return statsapi.FsStats{}, err
	} else if !info.IsDir() {
		return statsapi.FsStats{}, fmt.Errorf("%s is not a folder", dir)
	}
	var sum tally
	err := safepath.Walk(ctx, dir, func(_ *os.File, info fs.FileInfo) error {
		if countFolders || !info.IsDir() {
			sum.add(info)
		}
		return nil
	})
	if err != nil {
		// Not wrapped: a file that vanished on the way does not mean that the folder did.
		err = fmt.Errorf("only part of %s was counted: %v", dir, err)
	}
	return sum.stats(), err
}
