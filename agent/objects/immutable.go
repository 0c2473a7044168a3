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

// An immutable object is not watched, but it can be deleted and created again. So it is read again
// for each new pod, and when a container or an image pull needs it later.
const (
	// immutableTTL is how long one read of an immutable object is used for the pods that were tracked before it.
	immutableTTL = 10 * time.Second
	// relistWait is how long a pod that already has a copy waits for a newer one.
	relistWait = time.Second
)

// A previousCopy is the object as a watch had it before a restart, and the pods that it was served to.
type previousCopy struct {
	object kube.Object
	pods   sets.Set[types.UID]
	// immutable means that those pods keep the copy even if the object is deleted.
	immutable bool
}

// restartWatch replaces a watch with one that lists the object afresh. The caller holds mu.
func (s *Store) restartWatch(old *watch, uid types.UID) *watch {
	old.stop()
	w := s.start(old.ref, uid)
	w.pods, w.previous, w.restarted = old.pods, old.previous, true
	if object, exists := old.get(); exists {
		immutableAt := old.immutableAt.Load()
		w.previous = &previousCopy{object: object, pods: sets.New[types.UID](), immutable: immutableAt != nil}
		for uid, added := range old.pods {
			if immutableAt == nil || !added.After(*immutableAt) || old.previous != nil && old.previous.pods.Has(uid) {
				w.previous.pods.Insert(uid)
				if secret, ok := object.(*v1.Secret); ok && immutableAt != nil {
					s.pods[uid].firstSecrets[secret.Name] = cmp.Or(s.pods[uid].firstSecrets[secret.Name], secret)
				}
			}
		}
	} else if w.previous != nil && !w.previous.immutable {
		w.previous = nil
	}
	return w
}

// differsFromPrevious reports whether the first list of a restarted watch differs from its previous copy.
func (s *Store) differsFromPrevious(w *watch) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	object, exists := w.get()
	return w.restarted && (exists != (w.previous != nil) || exists && object.GetResourceVersion() != w.previous.object.GetResourceVersion())
}

// current returns an object for the pod in ctx. ok is false if no tracked pod refers to it.
func (s *Store) current(ctx context.Context, ref reference) (object kube.Object, ok bool, err error) {
	uid, asked := kube.PodOf(ctx), time.Now()
	for {
		s.mu.Lock()
		w := s.watches[ref]
		if w == nil {
			s.mu.Unlock()
			return nil, false, nil
		}
		added, tracked := w.pods[uid]
		if tracked && (w.isImmutableBefore(added) || w.isImmutableBefore(asked.Add(-immutableTTL))) {
			w = s.restartWatch(w, uid)
		}
		previous := w.previous
		s.mu.Unlock()

		if previous != nil && previous.pods.Has(uid) {
			object, err = w.readOrPrevious(ctx, previous)
			return object, true, err
		}
		// An immutable object that was listed before the pod was added must be read again.
		if object, err = w.read(ctx); err != nil || !w.isImmutableBefore(added) {
			return object, true, err
		}
	}
}

func (w *watch) isImmutableBefore(t time.Time) bool {
	immutableAt := w.immutableAt.Load()
	return closed(w.synced) && immutableAt != nil && immutableAt.Before(t)
}

// readOrPrevious is read for a pod that has a previous copy, which it keeps if the API server is unreachable.
func (w *watch) readOrPrevious(ctx context.Context, previous *previousCopy) (kube.Object, error) {
	ctx, cancel := context.WithDeadline(ctx, w.began.Add(relistWait))
	defer cancel()
	object, err := w.read(ctx)
	if err != nil && (previous.immutable || !apierrors.IsNotFound(err)) {
		return previous.object, nil
	}
	return object, err
}
