package policy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// linger is how long a watch outlasts its last use, so that a series of short pods does not list the cluster for each.
const linger = time.Minute

// ErrNoRights is in the error of an Enforcer that the API server does not let read what it needs.
var ErrNoRights = errors.New("run `kubectl apply -f deploy/bridge-rbac.yaml` (a package puts that file in /usr/share/keelson), " +
	"or start Keelson with --network-policy=false to enforce none")

// A watch follows one kind of object, while it is needed.
type watch struct {
	kind string
	// run watches until ctx ends. forget, under the Enforcer's lock, drops all that it has read.
	run    func(ctx context.Context)
	forget func()
	// store is nil without --offline-restart, and until the watch has started.
	store     kube.OfflineStore
	openStore func() kube.OfflineStore

	// These belong to Enforcer.Run.
	cancel   context.CancelFunc
	group    sync.WaitGroup
	neededAt time.Time

	// The Enforcer's lock guards these. synced is true once all objects have been read, and live while changes arrive.
	// relisting is true while a full list is being applied.
	synced, live, relisting bool
	// err is the last failure since the watch was last live.
	err error
}

// newWatch completes a cache's options. Their OnChange must call Enforcer.change.
func newWatch[T kube.Object, L runtime.Object](e *Enforcer, kind string, source kube.Source[L], options kube.CacheOptions[T]) *watch {
	w := &watch{kind: kind, openStore: func() kube.OfflineStore { return e.api.offlineStore("policy-" + kind) }}
	options.VersionsOnly = true
	options.OnCurrent = func(current bool) {
		e.change(func() bool {
			if w.live = current; current {
				w.err = nil
				e.confirmPods()
			}
			return true
		})
	}
	options.OnList = func(applying bool) {
		e.change(func() bool {
			w.relisting = applying
			return !applying
		})
	}
	options.OnError = func(err error) {
		e.change(func() bool {
			wasForbidden := apierrors.IsForbidden(w.err)
			if w.err = err; apierrors.IsForbidden(err) && !wasForbidden {
				slog.Warn("Network policies cannot be enforced, so running pods are left as they are and new ones wait", "err", w.problem())
			}
			return true
		})
	}
	w.run = func(ctx context.Context) {
		options.OfflineStore = w.store
		cache := kube.NewCache(source, options)
		w.group.Go(func() { _ = cache.Run(ctx) }) // its failures go to OnError
		if wake.Await(ctx, cache.Synced()) {
			e.change(func() bool {
				w.synced = true
				e.confirmPods()
				return true
			})
		}
	}
	return w
}

// whole reports whether the objects are all there, as the cluster had them at some time.
func (w *watch) whole() bool { return w.synced && !w.relisting }

func (w *watch) running() bool { return w.cancel != nil }

func (w *watch) start(ctx context.Context) {
	ctx, w.cancel = context.WithCancel(ctx)
	w.store = w.openStore()
	w.group.Go(func() { w.run(ctx) })
}

// stop must be called without the Enforcer's lock.
func (w *watch) stop() {
	if w.running() {
		w.cancel()
		w.group.Wait()
		w.cancel = nil
	}
}

// problem says why the watch is not synced, or not live.
func (w *watch) problem() error {
	switch {
	case w.err == nil && w.synced:
		return fmt.Errorf("the watch of %s is being resumed", w.kind)
	case w.err == nil:
		return fmt.Errorf("the API server has not listed %s yet", w.kind)
	case apierrors.IsForbidden(w.err):
		return fmt.Errorf("this node may not list and watch %s: %w", w.kind, ErrNoRights)
	default:
		return fmt.Errorf("cannot watch %s: %w", w.kind, w.err)
	}
}

// adjustWatches starts the watches that a policy of a local pod needs, and ends the others after a while.
func (e *Enforcer) adjustWatches(ctx context.Context) {
	e.mu.Lock()
	needs := e.compiler.Needs()
	e.mu.Unlock()
	for w, needed := range map[*watch]bool{e.remotePods: needs.Pods, e.namespaces: needs.Namespaces} {
		switch {
		case needed:
			if w.neededAt = time.Now(); !w.running() {
				w.start(ctx)
			}
		case w.running() && time.Since(w.neededAt) > linger:
			w.stop()
			if w.store != nil {
				w.store.Drop()
			}
			e.change(func() bool {
				w.synced, w.live, w.err = false, false, nil
				w.forget()
				return true
			})
		}
	}
}
