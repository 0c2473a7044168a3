package podsapi

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/wake"
)

const (
	maxWatchers = 100
	// maxBacklog bounds the changes that wait for one watcher. A pod has one entry, and a second once it is deleted.
	maxBacklog = 2048
)

var errTooSlow = status.Error(codes.ResourceExhausted, "the watcher fell too far behind: watch again")

// A store holds the pods, and what each watcher has yet to see of them.
type store struct {
	mu       sync.Mutex
	pods     map[types.UID]*v1.Pod
	watchers map[*watcher]struct{}
}

type change struct {
	pod     *v1.Pod
	deleted bool
}

// A watcher that is slow skips versions of a pod, but never the last one, nor its deletion.
type watcher struct {
	wake    wake.Signal
	backlog []change
	// newest has the index in backlog of each pod that is not deleted.
	newest     map[types.UID]int
	overflowed bool
}

func newStore() store {
	return store{pods: map[types.UID]*v1.Pod{}, watchers: map[*watcher]struct{}{}}
}

// Update takes a pod's new version, which must not change afterwards, or nil if it has left the node. It never waits
// for a watcher.
func (s *store) Update(uid types.UID, pod *v1.Pod) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, last := change{pod: pod}, s.pods[uid]
	switch pod {
	case last:
		return
	case nil:
		c = change{last, true}
		delete(s.pods, uid)
	default:
		s.pods[uid] = pod
	}
	for w := range s.watchers {
		w.add(c)
	}
}

func (w *watcher) add(c change) {
	defer w.wake.Send()
	switch i, waiting := w.newest[c.pod.UID]; {
	case waiting && !c.deleted:
		w.backlog[i] = c
	case w.overflowed || len(w.backlog) == maxBacklog:
		w.backlog, w.newest, w.overflowed = nil, nil, true
	case c.deleted:
		w.backlog = append(w.backlog, c)
		delete(w.newest, c.pod.UID)
	default:
		w.newest[c.pod.UID] = len(w.backlog)
		w.backlog = append(w.backlog, c)
	}
}

func (s *store) get(uid types.UID) *v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pods[uid]
}

func (s *store) list() []*v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sorted()
}

func (s *store) sorted() []*v1.Pod {
	return slices.SortedFunc(maps.Values(s.pods), func(a, b *v1.Pod) int { return cmp.Compare(a.UID, b.UID) })
}

// watch returns the pods as they are, and a watcher of all that changes from then on.
func (s *store) watch() (*watcher, []*v1.Pod, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.watchers) == maxWatchers {
		return nil, nil, status.Errorf(codes.ResourceExhausted, "there are %d watchers already", maxWatchers)
	}
	w := &watcher{wake: wake.New(), newest: map[types.UID]int{}}
	s.watchers[w] = struct{}{}
	return w, s.sorted(), nil
}

func (s *store) unwatch(w *watcher) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.watchers, w)
}

// take empties a watcher's backlog.
func (s *store) take(w *watcher) ([]change, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.overflowed {
		return nil, errTooSlow
	}
	changes := w.backlog
	w.backlog = nil
	clear(w.newest)
	return changes, nil
}
