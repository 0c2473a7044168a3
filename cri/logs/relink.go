package logs

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/internal/wake"
)

// KeepLinks recreates the symlinks in containersDir to the tracked logs whenever one of them, or the
// directory, is removed. It runs until ctx ends.
func (r *Rotator) KeepLinks(ctx context.Context, containersDir string) error {
	removed := wake.New()
	// The pause lets a bulk removal finish, so that one pass repairs all of it.
	for failing := false; wake.Sleep(ctx, pollInterval, nil); {
		err := os.MkdirAll(containersDir, 0o755)
		cancel, _ := r.changes.Once(containersDir+"/.", unix.IN_DELETE|unix.IN_MOVED_FROM, new(removed.Send))
		if err == nil {
			err = r.relink(containersDir)
		}
		if err != nil && !failing {
			slog.Warn("Cannot link the logs of running containers", "err", err)
		}
		failing = err != nil
		wake.Sleep(ctx, resyncInterval, removed)
		cancel()
	}
	return nil
}

func (r *Rotator) relink(containersDir string) (failed error) {
	r.mu.Lock()
	logs := slices.Collect(maps.Values(r.logs))
	r.mu.Unlock()
	for _, log := range logs {
		container := filepath.Dir(log.path)
		// Neither a namespace nor a pod's name can hold an underscore.
		pod := strings.Split(filepath.Base(filepath.Dir(container)), "_")
		if len(pod) != 3 {
			continue
		}
		link, err := linkPath(containersDir, pod[0], pod[1], filepath.Base(container), log.containerID)
		if err == nil {
			err = os.Symlink(log.path, link)
		}
		if err == nil && !r.isTracked(log) {
			// The container has exited meanwhile, and its files may have been removed already.
			err = ignoreMissing(os.Remove(link))
		}
		if !errors.Is(err, os.ErrExist) {
			failed = errors.Join(failed, err)
		}
	}
	return failed
}
