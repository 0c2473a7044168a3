package objects

import (
	"cmp"
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/kube"
)

// An immutable object is not watched, but it can be deleted and made again. So it is read
// again for each new pod, and when a container or a pull needs it later on.
const (
	// immutableTTL is how long one read serves the pods that had arrived by then.
	immutableTTL = 10 * time.Second
	// relistWait is how long a pod that already has a copy waits for a newer one.
	relistWait = time.Second
)

// An previousCopy is what a watch's predecessor had, and the pods that it served.
type previousCopy struct {
	object kube.Object
	pods   sets.Set[types.UID]
	// immutable means that those pods keep it when the object is deleted.
	immutable bool
}

// mayBeStale reports whether a watch has stopped, or has been interrupted, since its first list.
func (w *watch) mayBeStale() bool {
	return closed(w.synced) && (w.immutableAt.Load() != nil || w.lastError.Load() != nil)
}

// restartWatch replaces a watch with one that lists the object afresh. The caller holds mu.
func (s *Store) restartWatch(old *watch, uid types.UID) *watch {
	old.stop()
	w := s.start(old.ref, uid)
	w.pods, w.previous, w.restarted = old.pods, old.previous, true
	if object, exists := old.get(); exists {
		frozenAt := old.immutableAt.Load()
		w.previous = &previousCopy{object: object, pods: sets.New[types.UID](), immutable: frozenAt != nil}
		for uid, joined := range old.pods {
			if frozenAt == nil || !joined.After(*frozenAt) || old.previous != nil && old.previous.pods.Has(uid) {
				w.previous.pods.Insert(uid)
				if secret, ok := object.(*v1.Secret); ok && frozenAt != nil {
					s.pods[uid].firstSecrets[secret.Name] = cmp.Or(s.pods[uid].firstSecrets[secret.Name], secret)
				}
			}
		}
	} else if w.previous != nil && !w.previous.immutable {
		w.previous = nil
	}
	return w
}

// differsFromPrevious reports whether a watch's first list differs from what its predecessor had.
func (s *Store) differsFromPrevious(w *watch) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	object, exists := w.get()
	return w.restarted && (exists != (w.previous != nil) || exists && object.GetResourceVersion() != w.previous.object.GetResourceVersion())
}

// current returns an object for the pod that asks. ok is false if no pod names it.
func (s *Store) current(ctx context.Context, ref reference) (object kube.Object, ok bool, err error) {
	uid, asked := kube.PodOf(ctx), time.Now()
	for {
		s.mu.Lock()
		w := s.watches[ref]
		if w == nil {
			s.mu.Unlock()
			return nil, false, nil
		}
		if w.isTooOld(uid, asked) {
			w = s.restartWatch(w, uid)
		}
		earlier, joined := w.previous, w.pods[uid]
		s.mu.Unlock()

		if earlier != nil && earlier.pods.Has(uid) {
			object, err = w.readOrPrevious(ctx, earlier)
			return object, true, err
		}
		// The list that was under way may have been answered before the pod existed.
		if object, err = w.read(ctx); err != nil || !w.isImmutableBefore(joined) {
			return object, true, err
		}
	}
}

// isTooOld reports whether an immutable object has to be read again for a pod. The caller holds mu.
func (w *watch) isTooOld(uid types.UID, now time.Time) bool {
	joined, tracked := w.pods[uid]
	return tracked && (w.isImmutableBefore(joined) || w.isImmutableBefore(now.Add(-immutableTTL)))
}

func (w *watch) isImmutableBefore(t time.Time) bool {
	frozenAt := w.immutableAt.Load()
	return closed(w.synced) && frozenAt != nil && frozenAt.Before(t)
}

// readOrPrevious is read for a pod that has an earlier copy, which an outage must not take from it.
func (w *watch) readOrPrevious(ctx context.Context, earlier *previousCopy) (kube.Object, error) {
	ctx, cancel := context.WithDeadline(ctx, w.began.Add(relistWait))
	defer cancel()
	object, err := w.read(ctx)
	if err != nil && (earlier.immutable || !apierrors.IsNotFound(err)) {
		return earlier.object, nil
	}
	return object, err
}
