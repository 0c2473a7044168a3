package objects

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/kube"
)

// linger is how long a watch outlives its last pod, for the next pod of a Job or a rollout.
const linger = 30 * time.Second

// A watch follows one object for all the pods that name it.
type watch struct {
	ref    reference
	stop   context.CancelFunc
	get    func() (kube.Object, bool)
	synced <-chan struct{}
	shelf  kube.Shelf
	// overdue is closed when readers should no longer wait for the first list.
	overdue   chan struct{}
	lastError atomic.Pointer[error]
	// frozen means that the object is immutable, and no longer watched.
	frozen atomic.Bool

	// Guarded by the store's mutex.
	pods   sets.Set[types.UID]
	expiry *time.Timer
}

// join adds a pod to an object's watch. The caller holds mu.
func (s *Store) join(ref reference, uid types.UID) {
	w := s.watches[ref]
	if w != nil && w.expiry != nil {
		w.expiry.Stop()
		w.expiry = nil
		// A node loses its right to an object along with the last pod. A watch that
		// has met an error or stopped may be behind, and a new pod must not see that.
		if w.lastError.Load() != nil || w.frozen.Load() {
			w.stop()
			w = nil
		}
	}
	if w == nil {
		if ref.kind == configMap {
			w = startWatch(s, ref, s.client.ConfigMaps(ref.namespace), func(c *v1.ConfigMap) *bool { return c.Immutable })
		} else {
			w = startWatch(s, ref, s.client.Secrets(ref.namespace), func(c *v1.Secret) *bool { return c.Immutable })
		}
		s.watches[ref] = w
	}
	w.pods.Insert(uid)
}

// leave takes a pod off an object's watch. The caller holds mu.
func (s *Store) leave(ref reference, uid types.UID) {
	w := s.watches[ref]
	if w.pods.Delete(uid).Len() > 0 {
		return
	}
	var expiry *time.Timer
	expiry = time.AfterFunc(linger, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if w.expiry == expiry {
			w.stop()
			drop(w.shelf)
			delete(s.watches, ref)
		}
	})
	w.expiry = expiry
}

func startWatch[T kube.Object, L runtime.Object](s *Store, ref reference, source kube.Source[L], immutable func(T) *bool) *watch {
	ctx, stop := context.WithCancel(s.life)
	w := &watch{ref: ref, stop: stop, overdue: make(chan struct{}), pods: sets.New[types.UID]()}
	w.shelf = s.client.Shelf(string(ref.kind) + "/" + ref.namespace + "/" + ref.name)
	giveUp := sync.OnceFunc(func() { close(w.overdue) })
	began := time.Now()
	mirror := kube.NewMirror(source, kube.MirrorOptions[T]{
		FieldSelector: fields.OneTermEqualSelector("metadata.name", ref.name).String(),
		Shelf:         w.shelf,
		// kubectl apply keeps a second copy of the data in an annotation.
		Trim: func(object T) { object.SetAnnotations(nil) },
		OnChange: func(_, after T) {
			if _, exists := w.get(); exists && immutable(after) != nil && *immutable(after) {
				w.frozen.Store(true)
				stop()
			}
			if closed(w.synced) {
				s.wakeAll(w)
			}
		},
		OnError: func(err error) {
			if !closed(w.synced) && mayBeLag(err) && time.Since(began) < lagLimit {
				return
			}
			w.lastError.Store(&err)
			if w.awaitsRecall() {
				return
			}
			giveUp()
		},
	})
	w.synced = mirror.Synced()
	w.get = func() (kube.Object, bool) { return mirror.Get(ref.namespace, ref.name) }
	s.spawn(func() { _ = mirror.Run(ctx) })
	s.spawn(func() {
		defer time.AfterFunc(requestTimeout, giveUp).Stop()
		select {
		case <-w.synced:
		case <-ctx.Done():
		}
		// Until then readers wait for the list, and need no telling.
		if closed(w.overdue) {
			s.wakeAll(w)
		}
	})
	return w
}

func (s *Store) wakeAll(w *watch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for uid := range w.pods {
		s.wake(uid)
	}
}

// read returns the object as last seen. It waits only for the first list.
func (w *watch) read(ctx context.Context) (kube.Object, error) {
	var cause error
	select {
	case <-w.synced:
	case <-ctx.Done():
		cause = ctx.Err()
	case <-w.overdue:
		cause = errors.New("the API server has not answered")
		if last := w.lastError.Load(); last != nil {
			// Only the text: a failed list must never pass for the object's absence.
			cause = errors.New((*last).Error())
		}
	}
	if !closed(w.synced) {
		return nil, fmt.Errorf("read %s: %w", w.ref, cause)
	}
	if object, ok := w.get(); ok {
		return object, nil
	}
	return nil, apierrors.NewNotFound(v1.Resource(string(w.ref.kind)), w.ref.name)
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
