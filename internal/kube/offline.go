package kube

import (
	"context"
	"log/slog"

	"k8s.io/apimachinery/pkg/types"
)

// An OfflineStore keeps named items on disk, for a boot during which the API server is unreachable. Only AwaitOffline
// blocks.
type OfflineStore interface {
	// Put sets an item, or removes it if data is nil.
	Put(name string, data []byte)
	// Retain removes all items but the named ones, and marks the store complete.
	Retain(names map[string]bool)
	// Items returns all items, and whether the store has ever been marked complete.
	Items() (items map[string][]byte, complete bool)
	// Drop deletes the store and its file.
	Drop()

	// MarkOnline records that the API server has answered a list in this boot. Offline is false from then on.
	MarkOnline()
	// Offline reports whether the items should be used in place of the API server now.
	Offline() bool
	// AwaitOffline waits until Offline is true. It returns false if that will never happen.
	AwaitOffline(ctx context.Context) bool
}

// UseOfflineStores sets the function that opens offline stores. Call it before the client is used or copied.
func (c *Client) UseOfflineStores(open func(name string) OfflineStore) { c.openOffline = open }

// OfflineStore opens the store of that name. It returns nil if --offline-restart is off or the client is nil.
func (c *Client) OfflineStore(name string) OfflineStore {
	if c == nil || c.openOffline == nil {
		return nil
	}
	return c.openOffline(name)
}

// protoMessage is the encoding that every API type implements. It is protobuf, except for a network policy.
type protoMessage interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
}

// SaveOffline encodes an object and puts it in the store. It does nothing if the store is nil.
func SaveOffline(store OfflineStore, name string, object Object) {
	if store == nil {
		return
	}
	data, err := object.(protoMessage).Marshal()
	if err != nil {
		slog.Warn("Cannot keep an object for an offline restart", "object", name, "err", err)
		data = nil
	}
	store.Put(name, data)
}

// DecodeOffline decodes an item that SaveOffline made.
func DecodeOffline[T Object](data []byte) (T, error) {
	object := newObject[T]()
	return object, any(object).(protoMessage).Unmarshal(data)
}

type podKey struct{}

// ForPod attributes the API reads under ctx to a pod, so that their offline copies are kept while the pod exists.
func ForPod(ctx context.Context, uid types.UID) context.Context {
	return context.WithValue(ctx, podKey{}, uid)
}

// PodOf returns the UID that ForPod set, or "".
func PodOf(ctx context.Context) types.UID {
	uid, _ := ctx.Value(podKey{}).(types.UID)
	return uid
}

// loadOffline fills the cache from its offline store, if the node goes offline before the first list.
func (c *Cache[T]) loadOffline(ctx context.Context) {
	if !c.options.OfflineStore.AwaitOffline(ctx) {
		return
	}
	c.replacing.Lock()
	defer c.replacing.Unlock()
	items, complete := c.options.OfflineStore.Items()
	if !complete || !c.options.OfflineStore.Offline() {
		return
	}
	var objects []T
	for name, data := range items {
		object, err := DecodeOffline[T](data)
		if err != nil {
			slog.Warn("Cannot read a kept object, so its kind waits for the API server", "object", name, "err", err)
			return
		}
		objects = append(objects, object)
	}
	for _, object := range objects {
		c.put(object)
	}
	c.synced.Open()
}
