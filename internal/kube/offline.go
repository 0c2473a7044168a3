package kube

import (
	"context"
	"log/slog"
	"reflect"

	"k8s.io/apimachinery/pkg/types"
)

// A OfflineStore holds named items for a boot at which the API server does not answer. Only AwaitOffline blocks.
type OfflineStore interface {
	// Put sets an item, or removes it if data is nil.
	Put(name string, data []byte)
	// Retain removes all other items, and says that the shelf now lacks none.
	Retain(names map[string]bool)
	// Items returns them all, and whether the shelf has ever been complete.
	Items() (items map[string][]byte, complete bool)
	// Drop gives the shelf up for good.
	Drop()

	// Heard says that the API server has listed something, which ends the time offline.
	Heard()
	// Offline reports whether the items stand in for the API server now.
	Offline() bool
	// AwaitOffline waits until they do, and reports false if they never will.
	AwaitOffline(ctx context.Context) bool
}

// UseOfflineStores gives the client its shelves. It must be called before the client is used or copied.
func (c *Client) UseOfflineStores(open func(name string) OfflineStore) { c.shelves = open }

// OfflineStore returns the shelf of that name, or nil if nothing is kept or there is no client.
func (c *Client) OfflineStore(name string) OfflineStore {
	if c == nil || c.shelves == nil {
		return nil
	}
	return c.shelves(name)
}

// message is what every API type is.
type message interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
}

// SaveOffline puts an object on a shelf, which may be nil.
func SaveOffline(shelf OfflineStore, name string, object Object) {
	if shelf == nil {
		return
	}
	data, err := object.(message).Marshal()
	if err != nil {
		slog.Warn("Cannot keep an object for an offline restart", "object", name, "err", err)
		data = nil
	}
	shelf.Put(name, data)
}

// DecodeOffline decodes an item that SaveOffline made.
func DecodeOffline[T Object](data []byte) (T, error) {
	object := reflect.New(reflect.TypeFor[T]().Elem()).Interface()
	return object.(T), object.(message).Unmarshal(data)
}

type podKey struct{}

// ForPod marks the reads under ctx as one pod's, so that they can be kept for as long as it lives.
func ForPod(ctx context.Context, uid types.UID) context.Context {
	return context.WithValue(ctx, podKey{}, uid)
}

// PodOf returns what ForPod was given, or nothing.
func PodOf(ctx context.Context) types.UID {
	uid, _ := ctx.Value(podKey{}).(types.UID)
	return uid
}

// Listed is closed once the API server itself has delivered a full list. Synced may close earlier, from the shelf.
func (m *Cache[T]) Listed() <-chan struct{} { return m.listed }

// recall fills the mirror from its shelf, if the node goes offline before the first list.
func (m *Cache[T]) recall(ctx context.Context) {
	if !m.options.OfflineStore.AwaitOffline(ctx) {
		return
	}
	m.filling.Lock()
	defer m.filling.Unlock()
	items, complete := m.options.OfflineStore.Items()
	if !complete || !m.options.OfflineStore.Offline() {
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
		m.put(object)
	}
	m.markOnce.Do(func() { close(m.synced) })
}

// beginList keeps a recall from mixing with a list from the server, and returns what ends the list.
func (m *Cache[T]) beginList() (end func()) {
	shelf := m.options.OfflineStore
	if shelf != nil {
		shelf.Heard()
	}
	m.filling.Lock()
	return func() {
		defer m.filling.Unlock()
		if shelf != nil {
			names := map[string]bool{}
			for _, key := range m.keys() {
				names[key.String()] = true
			}
			shelf.Retain(names)
		}
		m.listOnce.Do(func() { close(m.listed) })
	}
}
