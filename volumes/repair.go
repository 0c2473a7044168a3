package volumes

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/atomicfile"
	"keelson/internal/inotify"
	"keelson/internal/wake"
	"keelson/volumes/internal/disk"
)

const (
	// checkDelay batches changes into one check, and lets a process that is removing files finish.
	checkDelay = time.Second
	// fullCheckInterval is how often all volumes are checked, to catch changes that inotify does not report.
	fullCheckInterval = 5 * time.Minute
	// pollInterval is how often a volume is checked if an inotify watch could not be added for it.
	pollInterval = 10 * time.Second
	// watchesPerVolume keeps one pod from using all of maxWatches. Only the full check covers further directories.
	watchesPerVolume = 32
	// maxWatches is half of the lowest default of fs.inotify.max_user_watches. The rest is for other programs.
	maxWatches = 4096
	// After maxFailedWrites, the repair of a volume's files waits for the next full check, because each write
	// triggers another check. One failure is not enough: the files may have been removed during the write.
	maxFailedWrites = 2
)

// A metadataFile is a file such as vol_data.json, which a later run needs to reconstruct or tear down a volume.
type metadataFile struct {
	path string
	data []byte
}

func (r metadataFile) restore() error {
	if data, err := os.ReadFile(r.path); err == nil && bytes.Equal(data, r.data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(r.path), disk.Private); err != nil {
		return err
	}
	return atomicfile.Write(r.path, r.data, 0o640)
}

// trackPaths adds each path that exists to Mounts or to entries, so that isPresent can detect that it is gone.
func (m *mountedVolume) trackPaths(paths ...string) {
	for _, path := range paths {
		if disk.MayBeMounted(path) {
			m.Mounts = append(m.Mounts, path)
		} else if _, err := os.Lstat(path); err == nil {
			m.entries = append(m.entries, path)
		}
	}
}

// isPresent reports whether a volume's mounts, symlinks and directory exist. It never looks inside
// a mount, which may hang.
func (m *mountedVolume) isPresent() bool {
	for _, path := range m.entries {
		// A privileged container may mount over its emptyDir, as FUSE sidecars do.
		if disk.MayBeMounted(path) {
			continue
		}
		if info, err := os.Lstat(path); err != nil || m.dirInfo != nil && (!info.IsDir() || !os.SameFile(info, m.dirInfo)) {
			return false
		}
	}
	return m.isMounted()
}

// isMounted reports whether all of the volume's mounts exist. One that cannot be examined counts as mounted.
func (m *mountedVolume) isMounted() bool {
	return !slices.ContainsFunc(m.Mounts, func(path string) bool { return !disk.MayBeMounted(path) })
}

// isIntact reports whether a volume is present and, for a projection, has the right files.
func (m *mountedVolume) isIntact(watch watchFunc) bool {
	for _, path := range m.entries {
		watch(filepath.Dir(path))
	}
	if present := m.isPresent(); !present || m.contents == nil {
		return present
	}
	t, err := m.contents.tree()
	return err == nil && t.matches(m.Path, watch)
}

// Run detects volumes whose files or mounts are removed or changed on the node, and has them repaired, until
// ctx ends. inotify and the mount table trigger the checks, so an idle node does only the periodic full check.
func (v *Volumes) Run(ctx context.Context) error {
	watcher := &inotify.Watcher[*volumeState]{MaxWatches: maxWatches}
	defer watcher.Close()
	mountWatch, err := disk.WatchMounts(v.checkNeeded.Send)
	if err == nil {
		defer func() { _ = mountWatch.Close() }()
		err = watcher.Open(v.checkSoon)
	}
	if err != nil {
		slog.Warn("Cannot watch the volumes of pods, so they will be polled", "err", err)
	}
	pause, nextFull := fullCheckInterval, time.Now().Add(fullCheckInterval)
	for wake.Sleep(ctx, pause, v.checkNeeded) && wake.Sleep(ctx, checkDelay, nil) {
		full := !time.Now().Before(nextFull)
		if full {
			nextFull = time.Now().Add(fullCheckInterval)
		}
		pause = time.Until(nextFull)
		for _, s := range v.allVolumes() {
			ready := s.ready.Load()
			if ready == nil || s.podCtx.Err() != nil {
				continue
			}
			if full {
				s.failedWrites.Store(0)
			}
			pollDue := !s.pollAt.IsZero() && !time.Now().Before(s.pollAt)
			if s.needsCheck.Swap(false) || full || pollDue || !s.damaged.Load() && !ready.isMounted() {
				v.check(s, watcher)
			}
			if !s.pollAt.IsZero() {
				pause = min(pause, time.Until(s.pollAt))
			}
		}
	}
	return nil
}

func (v *Volumes) checkSoon(s *volumeState) {
	s.needsCheck.Store(true)
	v.checkNeeded.Send()
}

func (v *Volumes) allVolumes() (all []*volumeState) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, p := range v.pods {
		all = slices.AppendSeq(all, maps.Values(p.volumes))
	}
	return all
}

// check restores a volume's metadata files and renews its watches. Any other repair may be slow,
// so it only wakes the pod's worker, whose Sync does it.
func (v *Volumes) check(s *volumeState, watcher *inotify.Watcher[*volumeState]) {
	s.pollAt = time.Time{}
	if !s.busy.TryAcquire(1) {
		s.pollAt = time.Now()
		return
	}
	defer s.busy.Release(1)
	if s.podCtx.Err() != nil {
		return
	}
	watches, ready, r := 0, s.ready.Load(), s.request.Load()
	watch := func(dir string) {
		if watches++; watches > watchesPerVolume {
			return
		}
		if _, err := watcher.Watch(dir, unix.IN_DELETE|unix.IN_MOVE|unix.IN_MODIFY|unix.IN_ATTRIB, s); err != nil {
			s.pollAt = time.Now().Add(pollInterval)
		}
	}
	for _, metadata := range ready.metadata {
		watch(filepath.Dir(metadata.path))
		if err := metadata.restore(); err != nil {
			slog.Warn("Cannot restore the record of a volume", "path", metadata.path, "err", err)
			s.pollAt = time.Now().Add(pollInterval)
		}
	}
	damaged := !ready.isIntact(watch)
	if damaged && s.failedWrites.Load() >= maxFailedWrites && ready.isPresent() {
		return
	}
	if wasDamaged := s.damaged.Swap(damaged); damaged && !wasDamaged {
		v.warn(r.pod, "VolumeDamaged", fmt.Sprintf("Files or mounts of volume %q were removed or changed on the node. Setting it up again.", r.volume.Name))
	}
	if damaged || ready.resync != nil && ready.resync.scheduleIfGrown() {
		v.options.Workers.Refresh(r.pod.UID)
	}
}
