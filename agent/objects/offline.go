package objects

import (
	"context"
	"fmt"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
)

// RuntimeClass reads a RuntimeClass from the server.
func (s *Store) RuntimeClass(ctx context.Context, name string) (*nodev1.RuntimeClass, error) {
	return getOrLoadOffline(ctx, s, "runtimeclass", name, func(c *kube.Client) getter[*nodev1.RuntimeClass] { return c.RuntimeClasses() })
}

// openOfflineStore returns the shelf of a pod's tokens and of the objects that are read for it, or nil.
func (s *Store) openOfflineStore(uid types.UID) kube.OfflineStore {
	shelf := s.client.OfflineStore("pod/" + string(uid))
	if shelf != nil {
		// Each item stands for itself, so there is no list to wait for.
		if _, complete := shelf.Items(); !complete {
			shelf.Retain(nil)
		}
	}
	return shelf
}

func dropOffline(shelf kube.OfflineStore) {
	if shelf != nil {
		shelf.Drop()
	}
}

// loadOffline returns an object from a shelf, which may be nil, if the node is offline.
func loadOffline[T kube.Object](shelf kube.OfflineStore, name string) (object T, found bool) {
	if shelf == nil || !shelf.Offline() {
		return object, false
	}
	items, _ := shelf.Items()
	object, err := kube.DecodeOffline[T](items[name])
	return object, err == nil && items[name] != nil
}

// getOrLoadOffline is get, with the answer kept for the pod that asks. scope is the kind, and the namespace if it has one.
func getOrLoadOffline[T kube.Object, C getter[T]](ctx context.Context, s *Store, scope, name string, resource func(*kube.Client) C) (T, error) {
	s.mu.Lock()
	shelf, limit := s.pods[kube.PodOf(ctx)].offline, s.pods[kube.PodOf(ctx)].requests
	s.mu.Unlock()
	if object, found := loadOffline[T](shelf, scope+"/"+name); found {
		return object, nil
	}
	defer limit.acquire(ctx)()
	object, err := get[T](ctx, s.client, name, resource)
	if err == nil {
		kube.SaveOffline(shelf, scope+"/"+name, object)
	}
	return object, err
}

func (k tokenKey) String() string { return fmt.Sprintf("token/%s/%d", k.audiences, k.seconds) }

func (t *token) saveOffline(shelf kube.OfflineStore, key tokenKey) {
	kube.SaveOffline(shelf, key.String(), &authenticationv1.TokenRequest{
		Status: authenticationv1.TokenRequestStatus{Token: t.value, ExpirationTimestamp: metav1.NewTime(t.expiresAt)},
	})
}

// loadOffline takes the kept token, even one that has expired: most pods mount a token that
// they never use, and none could use it on an API server that is away.
func (t *token) loadOffline(shelf kube.OfflineStore, key tokenKey) {
	if kept, found := loadOffline[*authenticationv1.TokenRequest](shelf, key.String()); found {
		t.value, t.expiresAt, t.fromOffline = kept.Status.Token, kept.Status.ExpirationTimestamp.Time, true
	}
}

func (t *token) valid() bool { return t.fromOffline || time.Now().Before(t.expiresAt) }

// hasOfflineCopy reports whether the shelf is about to supply what the server has failed to.
func (w *watch) hasOfflineCopy() bool {
	if w.offline == nil || !w.offline.Offline() {
		return false
	}
	_, complete := w.offline.Items()
	return complete
}
