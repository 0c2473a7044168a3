// Package offline keeps a copy of API objects on disk for --offline-restart, and decides when that copy is used in
// place of the API server. Stock has no counterpart.
//
// The copy is used only until the API server first answers in a boot. After that the runtime and the kernel may be
// ahead of the copy, and an agent that restarts must not roll them back.
package offline

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

const (
	// grace is how long a boot waits for the API server before it uses the copy.
	grace = 10 * time.Second
	// minFlushDelay coalesces a burst of changes into one write.
	minFlushDelay = time.Second
	// orphanDelay is how long the pods have to open their buckets, once all pods are known.
	orphanDelay = time.Minute
)

// A Store is a folder with one file for each bucket.
type Store struct {
	dir, marker string
	graceOver   *wake.Latch
	// online is true once the API server has answered in this boot.
	online  atomic.Bool
	changed wake.Signal

	mu sync.Mutex
	// buckets and dirty are keyed by file name. A dirty file without a bucket is to be removed.
	buckets map[string]*bucket
	dirty   map[string]bool
}

// New loads the buckets in dir. marker is the file that MarkOnline creates, at a path that a reboot clears.
func New(dir, marker string) (*Store, error) {
	s := &Store{dir: dir, marker: marker, graceOver: wake.NewLatch(), changed: wake.New(), buckets: map[string]*bucket{}, dirty: map[string]bool{}}
	_, err := os.Lstat(marker)
	s.online.Store(!errors.Is(err, fs.ErrNotExist))
	return s, s.load()
}

// Open returns the bucket with a name such as "pods" or "secret/shop/db", and creates it if needed.
func (s *Store) Open(name string) kube.OfflineStore {
	file := fileName(name)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.buckets[file] == nil {
		s.buckets[file] = &bucket{Store: s, file: file, items: map[string][]byte{}}
	}
	s.buckets[file].opened = true
	return s.buckets[file]
}

// Run writes changes to disk until ctx ends. orphanDelay after synced is closed, it removes the buckets that have not
// been opened.
func (s *Store) Run(ctx context.Context, synced <-chan struct{}) error {
	defer time.AfterFunc(grace, s.endGrace).Stop()
	var sweep, due <-chan time.Time
	delay, failing := minFlushDelay, false
	for {
		select {
		case <-ctx.Done():
			if err := s.flush(); err != nil {
				slog.Warn("The copy for an offline restart is out of date", "err", err)
			}
			return nil
		case <-synced:
			synced, sweep = nil, time.After(orphanDelay)
		case <-sweep:
			s.removeOrphans()
		case <-s.changed:
			if due == nil {
				due = time.After(delay)
			}
		case <-due:
			began := time.Now()
			err := s.flush()
			if err != nil && !failing {
				slog.Warn("The copy for an offline restart is out of date; retrying", "err", err)
			}
			// Spend at most a twentieth of the time on writing, even in a large cluster that changes constantly.
			due, delay, failing = nil, min(max(minFlushDelay, 20*time.Since(began)), time.Minute), err != nil
		}
	}
}

func (s *Store) endGrace() {
	if !s.online.Load() {
		slog.Warn("The API server has not answered since the boot; going by what was kept, until it does", "folder", s.dir)
	}
	s.graceOver.Open()
}

// MarkOnline implements kube.OfflineStore.
func (s *Store) MarkOnline() {
	if s.online.Swap(true) {
		return
	}
	if err := os.WriteFile(s.marker, nil, 0o600); err != nil {
		slog.Warn("Cannot note that the API server has answered in this boot", "err", err)
	}
}

// Offline implements kube.OfflineStore.
func (s *Store) Offline() bool {
	select {
	case <-s.graceOver.Done():
		return !s.online.Load()
	default:
		return false
	}
}

// AwaitOffline implements kube.OfflineStore.
func (s *Store) AwaitOffline(ctx context.Context) bool {
	return s.graceOver.Wait(ctx) && s.Offline()
}

func (s *Store) removeOrphans() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for file, bucket := range s.buckets {
		if !bucket.opened {
			delete(s.buckets, file)
			s.markDirty(file)
		}
	}
}

// markDirty schedules a file for the next flush. s.mu must be held.
func (s *Store) markDirty(file string) {
	s.dirty[file] = true
	s.changed.Send()
}

// flush writes or removes the dirty files. Those that fail stay dirty.
func (s *Store) flush() (err error) {
	s.mu.Lock()
	contents := map[string]map[string][]byte{}
	for file := range s.dirty {
		contents[file] = nil
		if bucket := s.buckets[file]; bucket != nil && bucket.complete {
			contents[file] = maps.Clone(bucket.items)
		}
	}
	clear(s.dirty)
	s.mu.Unlock()
	for file, items := range contents {
		if failure := s.write(file, items); failure != nil {
			err = failure
			s.mu.Lock()
			s.markDirty(file)
			s.mu.Unlock()
		}
	}
	return err
}

// A bucket is a set of items that is saved as one file. It implements kube.OfflineStore. The Store's lock guards it.
type bucket struct {
	*Store
	file  string
	items map[string][]byte
	// complete is set by the first Retain. Only a complete bucket is written to disk.
	complete bool
	// opened is false for a bucket that was loaded from disk and has not been opened in this run.
	opened bool
}

func (b *bucket) Put(name string, data []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if bytes.Equal(b.items[name], data) {
		return
	}
	if b.items[name] = data; data == nil {
		delete(b.items, name)
	}
	b.markDirty(b.file)
}

func (b *bucket) Retain(names map[string]bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	before := len(b.items)
	maps.DeleteFunc(b.items, func(name string, _ []byte) bool { return !names[name] })
	if !b.complete || len(b.items) != before {
		b.complete = true
		b.markDirty(b.file)
	}
}

func (b *bucket) Items() (map[string][]byte, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return maps.Clone(b.items), b.complete
}

func (b *bucket) Drop() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.buckets[b.file] == b {
		delete(b.buckets, b.file)
		b.markDirty(b.file)
	}
}
