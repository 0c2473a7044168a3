package objects

import (
	"context"

	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
)

// openOfflineStore returns the offline store for a pod's tokens and for the objects that are read for it, or nil.
func (s *Store) openOfflineStore(uid types.UID) kube.OfflineStore {
	offline := s.client.OfflineStore("pod/" + string(uid))
	if offline != nil {
		// The items are saved one by one and not from a list, so mark the store complete at once.
		if _, complete := offline.Items(); !complete {
			offline.Retain(nil)
		}
	}
	return offline
}

func dropOffline(offline kube.OfflineStore) {
	if offline != nil {
		offline.Drop()
	}
}

// loadOffline returns an object from an offline store, which may be nil, if the node is offline.
func loadOffline[T kube.Object](offline kube.OfflineStore, name string) (object T, found bool) {
	if offline == nil || !offline.Offline() {
		return object, false
	}
	items, _ := offline.Items()
	object, err := kube.DecodeOffline[T](items[name])
	return object, err == nil && items[name] != nil
}

// getOrLoadOffline is get, backed by the offline store of the pod in ctx. scope is the resource,
// with its namespace if it has one.
func getOrLoadOffline[T kube.Object, C getter[T]](ctx context.Context, s *Store, scope, name string, resource func(*kube.Client) C) (T, error) {
	s.mu.Lock()
	offline, limit := s.pods[kube.PodOf(ctx)].offline, s.pods[kube.PodOf(ctx)].requests
	s.mu.Unlock()
	if object, found := loadOffline[T](offline, scope+"/"+name); found {
		return object, nil
	}
	defer limit.acquire(ctx)()
	object, err := get[T](ctx, s.client, name, resource)
	if err == nil {
		kube.SaveOffline(offline, scope+"/"+name, object)
	}
	return object, err
}

// hasOfflineCopy reports whether a cache is about to load its objects from its offline store, which may be nil.
func hasOfflineCopy(offline kube.OfflineStore) bool {
	if offline == nil || !offline.Offline() {
		return false
	}
	_, complete := offline.Items()
	return complete
}
