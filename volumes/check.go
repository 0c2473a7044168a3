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
	"keelson/internal/safepath"
	"keelson/internal/wake"
	"keelson/volumes/internal/disk"
)

const (
	// checkDelay lets whatever is removing files finish, and makes one check of many changes.
	checkDelay = time.Second
	// fullCheckInterval is how often all volumes are checked, for what the kernel does not report.
	fullCheckInterval = 5 * time.Minute
	// pollInterval is how often a volume is checked for which the kernel has refused a watch.
	pollInterval = 10 * time.Second
	// watchesPerVolume keeps one pod from using up the node's. Further folders are left to fullCheck.
	watchesPerVolume = 32
	// maxWatches is half of the lowest default of fs.inotify.max_user_watches. The rest is for other programs.
	maxWatches = 4096
	// maxFailedWrites is when the repair of a volume's files is left to the next fullCheck, since each
	// write causes another check. One failure is not enough: the files may have been removed during it.
	maxFailedWrites = 2
)

// A metadataFile is a small file beside a volume, which a later run needs in order to adopt or release it.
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

// trackPaths notes paths as they are now, so that inPlace can tell when one has been unmounted or removed.
func (p *mountedVolume) trackPaths(paths ...string) {
	for _, path := range paths {
		if mounted, err := safepath.IsMountPoint(path); mounted || err != nil {
			p.mounts = append(p.mounts, path)
		} else if _, err := os.Lstat(path); err == nil {
			p.entries = append(p.entries, path)
		}
	}
}

// isPresent reports whether a volume's mounts, links and folder are there. It never looks into a mount, which may be dead.
func (p *mountedVolume) isPresent() bool {
	for _, path := range p.entries {
		// A privileged container may mount over its emptyDir, as FUSE sidecars do.
		if mounted, err := safepath.IsMountPoint(path); mounted || err != nil {
			continue
		}
		if info, err := os.Lstat(path); err != nil || p.dirInfo != nil && (!info.IsDir() || !os.SameFile(info, p.dirInfo)) {
			return false
		}
	}
	return p.isMounted()
}

// isMounted leaves a mount that cannot be examined to whoever serves it.
func (p *mountedVolume) isMounted() bool {
	return !slices.ContainsFunc(p.mounts, func(path string) bool {
		mounted, err := safepath.IsMountPoint(path)
		return err == nil && !mounted
	})
}

// isIntact reports whether a volume is as it was set up.
func (p *mountedVolume) isIntact(watch watchFunc) bool {
	for _, path := range p.entries {
		watch(filepath.Dir(path))
	}
	if inPlace := p.isPresent(); !inPlace || p.contents == nil {
		return inPlace
	}
	t, err := p.contents.tree()
	return err == nil && t.matches(p.path, watch)
}

// Run has volumes repaired when their files or mounts are removed or changed on the node, until ctx ends.
// The kernel says when to look, so a node on which nothing changes does no more than the fullCheck.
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

// check restores a volume's records. Any other repair may be slow, and is left to the pod's next Sync.
func (v *Volumes) check(s *volumeState, watcher *inotify.Watcher[*volumeState]) {
	s.pollAt = time.Time{}
	select {
	case s.busy <- struct{}{}:
		defer func() { <-s.busy }()
	default:
		s.pollAt = time.Now()
		return
	}
	if s.podCtx.Err() != nil {
		return
	}
	watches, ready, r := 0, s.ready.Load(), s.request.Load()
	watch := func(dir string) {
		if watches++; watches > watchesPerVolume {
			return
		}
		if _, ok := watcher.Once(dir, unix.IN_DELETE|unix.IN_MOVE|unix.IN_MODIFY|unix.IN_ATTRIB, s); !ok {
			s.pollAt = time.Now().Add(pollInterval)
		}
	}
	for _, record := range ready.metadata {
		watch(filepath.Dir(record.path))
		if err := record.restore(); err != nil {
			slog.Warn("Cannot restore the record of a volume", "path", record.path, "err", err)
			s.pollAt = time.Now().Add(pollInterval)
		}
	}
	damaged := !ready.isIntact(watch)
	if damaged && s.failedWrites.Load() >= maxFailedWrites && ready.isPresent() {
		return
	}
	if told := s.damaged.Swap(damaged); damaged && !told {
		v.warn(r.pod, "VolumeDamaged", fmt.Sprintf("Files or mounts of volume %q were removed or changed on the node. Setting it up again.", r.volume.Name))
	}
	if damaged || ready.resync != nil && ready.resync.scheduleIfGrown() {
		v.workers.Refresh(r.pod.UID)
	}
}
