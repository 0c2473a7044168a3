package objects

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// idleWatchTTL is how long a watch is kept after its last pod, for the next pod of a Job or a rollout.
const idleWatchTTL = 30 * time.Second

// A watch follows one object for all the pods that name it.
type watch struct {
	ref     reference
	stop    context.CancelFunc
	get     func() (kube.Object, bool)
	synced  <-chan struct{}
	offline kube.OfflineStore
	// timedOut opens when readers should no longer wait for the first list.
	timedOut  *wake.Latch
	lastError atomic.Pointer[error]
	began     time.Time
	// immutableAt is set once the object is seen to be immutable, which stops the watch. It is when
	// the object was last known to exist.
	immutableAt atomic.Pointer[time.Time]

	// Guarded by the store's mutex. pods has the time at which each pod was added.
	pods   map[types.UID]time.Time
	expiry *time.Timer
	// restarted means that this watch replaced another. previous is that one's object, or nil.
	restarted bool
	previous  *previousCopy
}

// addPod adds a pod to an object's watch. The caller holds mu.
func (s *Store) addPod(ref reference, uid types.UID) {
	now, w := time.Now(), s.watches[ref]
	if w == nil {
		w = s.start(ref, uid)
	} else if _, added := w.pods[uid]; added {
		return
	}
	wasIdle := w.expiry != nil
	if wasIdle {
		w.expiry.Stop()
		w.expiry = nil
	}
	// A new pod must not get its object from a watch that has stopped or failed since its first list. The node
	// authorizer also revokes access to an object with its last pod, so an idle watch may have been refused.
	failed := w.lastError.Load() != nil
	if closed(w.synced) && (failed || w.immutableAt.Load() != nil) || wasIdle && failed {
		w = s.restartWatch(w, uid)
	}
	w.pods[uid] = now
}

// start starts a watch and makes it the current one for its object. Its first list counts against
// the pod's requestLimit. The caller holds mu.
func (s *Store) start(ref reference, uid types.UID) *watch {
	if limit := s.pods[uid].requests; ref.kind == configMap {
		s.watches[ref] = startWatch(s, ref, limit, s.client.ConfigMaps(ref.namespace), func(c *v1.ConfigMap) *bool { return c.Immutable })
	} else {
		s.watches[ref] = startWatch(s, ref, limit, s.client.Secrets(ref.namespace), func(c *v1.Secret) *bool { return c.Immutable })
	}
	return s.watches[ref]
}

// removePod takes a pod off an object's watch. The caller holds mu.
func (s *Store) removePod(ref reference, uid types.UID) {
	w := s.watches[ref]
	if delete(w.pods, uid); len(w.pods) > 0 {
		return
	}
	var expiry *time.Timer
	expiry = time.AfterFunc(idleWatchTTL, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if w.expiry == expiry {
			w.stop()
			dropOffline(w.offline)
			delete(s.watches, ref)
		}
	})
	w.expiry = expiry
}

func startWatch[T kube.Object, L runtime.Object](s *Store, ref reference, limit requestLimit, source kube.Source[L], immutable func(T) *bool) *watch {
	ctx, stop := context.WithCancel(s.ctx)
	w := &watch{ref: ref, stop: stop, timedOut: wake.NewLatch(), began: time.Now(), pods: map[types.UID]time.Time{}}
	w.offline = s.client.OfflineStore(string(ref.kind) + "/" + ref.namespace + "/" + ref.name)
	var asked time.Time
	cache := kube.NewCache(source, kube.CacheOptions[T]{
		FieldSelector: fields.OneTermEqualSelector("metadata.name", ref.name).String(),
		OfflineStore:  w.offline,
		// kubectl apply keeps a second copy of the data in an annotation.
		Trim: func(object T) { object.SetAnnotations(nil) },
		OnChange: func(_, after T) {
			if _, exists := w.get(); exists && ptr.Deref(immutable(after), false) {
				if closed(w.synced) {
					w.immutableAt.Store(new(time.Now()))
				} else {
					w.immutableAt.Store(&asked)
				}
				stop()
			}
			if closed(w.synced) {
				s.wakeAll(w)
			}
		},
		OnError: func(err error) {
			if !closed(w.synced) && mayBeLag(err) && time.Since(asked) < lagLimit {
				return
			}
			w.lastError.Store(&err)
			if !hasOfflineCopy(w.offline) {
				w.timedOut.Open()
			}
		},
	})
	w.synced = cache.Synced()
	w.get = func() (kube.Object, bool) { return cache.Get(ref.namespace, ref.name) }
	s.spawn(func() {
		done := limit.acquire(ctx)
		asked = time.Now()
		s.running.Go(func() { _ = cache.Run(ctx) })
		defer time.AfterFunc(requestTimeout, w.timedOut.Open).Stop()
		select {
		case <-w.synced:
		case <-ctx.Done():
		}
		done()
		// Until the watch times out, readers are blocked on the first list and need no wake-up.
		if s.differsFromPrevious(w) || closed(w.timedOut.Done()) {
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
	case <-w.timedOut.Done():
		cause = errors.New("the API server has not answered")
		if last := w.lastError.Load(); last != nil {
			// Keep only the text, so that a NotFound from the list is never taken to mean that the object does not exist.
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
