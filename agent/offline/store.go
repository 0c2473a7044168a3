// Package offline owns the copy on disk of what the API server has said, and the
// decision that a boot must do with that copy.
//
// The copy stands in only until the API server is first heard in a boot. From then on the
// runtime and the kernel may be ahead of it, and an agent that restarts must not set them back.
package offline

import (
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
	// grace is how long a boot waits for the API server, which may know better.
	grace = 10 * time.Second
	// gather lets a burst of changes cost one write.
	gather = time.Second
	// claimTime is how long the pods have to open their shelves, once they are all known.
	claimTime = time.Minute
)

// A Store is a folder of shelves, each of them a file.
type Store struct {
	dir, marker string
	// waited is closed when the grace has passed.
	waited  chan struct{}
	heard   atomic.Bool
	changed wake.Signal

	mu sync.Mutex
	// shelves and dirty go by the name of the file. A dirty file without a shelf is to be removed.
	shelves map[string]*shelf
	dirty   map[string]bool
}

// New reads the shelves in dir. marker is a path that a reboot clears.
func New(dir, marker string) (*Store, error) {
	s := &Store{dir: dir, marker: marker, waited: make(chan struct{}), changed: wake.New(), shelves: map[string]*shelf{}, dirty: map[string]bool{}}
	_, err := os.Lstat(marker)
	s.heard.Store(!errors.Is(err, fs.ErrNotExist))
	return s, s.load()
}

// Open returns the shelf of a name such as "pods" or "secret/shop/db".
func (s *Store) Open(name string) kube.OfflineStore {
	file := fileOf(name)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shelves[file] == nil {
		s.shelves[file] = &shelf{Store: s, file: file, items: map[string][]byte{}}
	}
	s.shelves[file].claimed = true
	return s.shelves[file]
}

// Run writes changes until ctx ends. Some time after settled closes, it removes the shelves that nobody has opened.
func (s *Store) Run(ctx context.Context, settled <-chan struct{}) error {
	defer time.AfterFunc(grace, s.giveUpWaiting).Stop()
	var sweep, due <-chan time.Time
	pause, failing := gather, false
	for {
		select {
		case <-ctx.Done():
			if err := s.flush(); err != nil {
				slog.Warn("The copy for an offline restart is out of date", "err", err)
			}
			return nil
		case <-settled:
			settled, sweep = nil, time.After(claimTime)
		case <-sweep:
			s.dropUnclaimed()
		case <-s.changed:
			if due == nil {
				due = time.After(pause)
			}
		case <-due:
			began := time.Now()
			err := s.flush()
			if err != nil && !failing {
				slog.Warn("The copy for an offline restart is out of date; retrying", "err", err)
			}
			// A large cluster that never rests gets a twentieth of the disk's time.
			due, pause, failing = nil, min(max(gather, 20*time.Since(began)), time.Minute), err != nil
		}
	}
}

func (s *Store) giveUpWaiting() {
	if !s.heard.Load() {
		slog.Warn("The API server has not answered since the boot; going by what was kept, until it does", "folder", s.dir)
	}
	close(s.waited)
}

// Heard implements kube.OfflineStore.
func (s *Store) Heard() {
	if s.heard.Swap(true) {
		return
	}
	if err := os.WriteFile(s.marker, nil, 0o600); err != nil {
		slog.Warn("Cannot note that the API server has answered in this boot", "err", err)
	}
}

// Offline implements kube.OfflineStore.
func (s *Store) Offline() bool {
	select {
	case <-s.waited:
		return !s.heard.Load()
	default:
		return false
	}
}

// AwaitOffline implements kube.OfflineStore.
func (s *Store) AwaitOffline(ctx context.Context) bool {
	select {
	case <-s.waited:
		return s.Offline()
	case <-ctx.Done():
		return false
	}
}

func (s *Store) dropUnclaimed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for file, shelf := range s.shelves {
		if !shelf.claimed {
			delete(s.shelves, file)
			s.touch(file)
		}
	}
}

// touch needs the lock.
func (s *Store) touch(file string) {
	s.dirty[file] = true
	s.changed.Send()
}

// flush brings the changed files up to date. Those that fail stay dirty.
func (s *Store) flush() (err error) {
	s.mu.Lock()
	contents := map[string]map[string][]byte{}
	for file := range s.dirty {
		contents[file] = nil
		if shelf := s.shelves[file]; shelf != nil && shelf.complete {
			contents[file] = maps.Clone(shelf.items)
		}
	}
	clear(s.dirty)
	s.mu.Unlock()
	for file, items := range contents {
		if failure := s.write(file, items); failure != nil {
			err = failure
			s.mu.Lock()
			s.touch(file)
			s.mu.Unlock()
		}
	}
	return err
}
