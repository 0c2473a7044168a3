package kube

import (
	"context"
	"maps"
	"math"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// pageSize is large because each page of a list costs a token of the rate limit,
// which for the proxy half is five a second.
const pageSize = 5000

// A Source lists and watches one resource.
type Source[L runtime.Object] interface {
	List(ctx context.Context, options metav1.ListOptions) (L, error)
	Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error)
}

// CacheOptions choose what a Cache follows and whom it tells.
type CacheOptions[T Object] struct {
	FieldSelector string
	LabelSelector string
	// Trim drops what the reader does not need from an object before it is kept.
	// Managed fields are always dropped.
	Trim func(T)
	// OnChange is called after each change, in order, and must not block. before
	// is nil for a new object, and after is nil for one that is gone.
	OnChange func(before, after T)
	// PassOn is for a reader that keeps what it needs by itself. The mirror then holds no object:
	// Get and List find none, and OnChange's before has only its name and version.
	PassOn bool
	// OnError hears of each list or watch request that failed. They are retried.
	OnError func(error)
	// OfflineStore, if set, keeps the objects, and stands in for the first list while the node is offline.
	OfflineStore OfflineStore
}

// A Cache keeps a local copy of some API objects. Readers must not change them.
type Cache[T Object] struct {
	options  CacheOptions[T]
	source   *cache.ListWatch
	synced   chan struct{}
	markOnce sync.Once
	listed   chan struct{}
	listOnce sync.Once
	// filling is held while a full list is delivered.
	filling sync.Mutex

	mu      sync.RWMutex
	objects map[types.NamespacedName]T
	// versions stands in for objects under PassOn.
	versions map[types.NamespacedName]string
}

// NewCache prepares a mirror, which fills once Run is called.
func NewCache[T Object, L runtime.Object](source Source[L], options CacheOptions[T]) *Cache[T] {
	m := &Cache[T]{
		options: options, synced: make(chan struct{}), listed: make(chan struct{}), objects: map[types.NamespacedName]T{},
		versions: map[types.NamespacedName]string{},
	}
	selected := func(o metav1.ListOptions) metav1.ListOptions {
		o.FieldSelector, o.LabelSelector = options.FieldSelector, options.LabelSelector
		return o
	}
	reported := func(ctx context.Context, err error) error {
		if err != nil && ctx.Err() == nil && options.OnError != nil {
			options.OnError(err)
		}
		return err
	}
	m.source = &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			// Always the newest. Version 0 allows a lagging server to leave out objects, which
			// the reader would take to be gone. Any other, with a page size, means exactly that
			// version, from which a server that has restarted refuses to watch.
			o.ResourceVersion = ""
			list, err := source.List(ctx, selected(o))
			return list, reported(ctx, err)
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			w, err := source.Watch(ctx, selected(o))
			return w, reported(ctx, err)
		},
	}
	return m
}

// Run follows the API until ctx ends.
func (m *Cache[T]) Run(ctx context.Context) error {
	if m.options.OfflineStore != nil {
		var recalling sync.WaitGroup
		defer recalling.Wait()
		recalling.Go(func() { m.recall(ctx) })
	}
	// Failures go to OnError, whose owner knows which of them deserve a log line.
	quiet := logr.Discard()
	var kind T
	reflector := cache.NewReflectorWithOptions(listThenWatch{m.source}, kind, mirrorStore[T]{m}, cache.ReflectorOptions{
		Logger:          &quiet,
		MinWatchTimeout: 30 * time.Minute,
		// The first retries are quick because a node's right to an object can lag
		// a pod's binding. The cap is low so that an outage's end is soon noticed.
		Backoff: &wait.Backoff{Duration: 10 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: math.MaxInt32, Cap: 3 * time.Second},
	})
	reflector.WatchListPageSize = pageSize
	reflector.RunWithContext(logr.NewContext(ctx, quiet))
	return nil
}

// Synced is closed once the first full list has been delivered.
func (m *Cache[T]) Synced() <-chan struct{} { return m.synced }

// Get returns one object. The namespace is empty for kinds that have none.
func (m *Cache[T]) Get(namespace, name string) (T, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	object, ok := m.objects[types.NamespacedName{Namespace: namespace, Name: name}]
	return object, ok
}

// List returns all objects, in no order.
func (m *Cache[T]) List() []T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.Collect(maps.Values(m.objects))
}

// keys names all objects, also under PassOn.
func (m *Cache[T]) keys() []types.NamespacedName {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.AppendSeq(slices.Collect(maps.Keys(m.objects)), maps.Keys(m.versions))
}

func keyOf(object metav1.Object) types.NamespacedName {
	return types.NamespacedName{Namespace: object.GetNamespace(), Name: object.GetName()}
}

// held returns what the mirror has under a key. The caller holds the lock.
func (m *Cache[T]) held(key types.NamespacedName) (object T, had bool) {
	version, passed := m.versions[key]
	if !passed {
		object, had = m.objects[key]
		return object, had
	}
	object = reflect.New(reflect.TypeFor[T]().Elem()).Interface().(T)
	object.SetNamespace(key.Namespace)
	object.SetName(key.Name)
	object.SetResourceVersion(version)
	return object, true
}

func (m *Cache[T]) put(object T) {
	object.SetManagedFields(nil)
	if m.options.Trim != nil {
		m.options.Trim(object)
	}
	m.mu.Lock()
	before, had := m.held(keyOf(object))
	if had && before.GetResourceVersion() == object.GetResourceVersion() && (m.options.PassOn || before.GetUID() == object.GetUID()) {
		m.mu.Unlock()
		return
	}
	if m.options.PassOn {
		m.versions[keyOf(object)] = object.GetResourceVersion()
	} else {
		m.objects[keyOf(object)] = object
	}
	m.mu.Unlock()
	if m.options.OfflineStore != nil {
		SaveOffline(m.options.OfflineStore, keyOf(object).String(), object)
	}
	m.notify(before, object)
}

func (m *Cache[T]) remove(key types.NamespacedName) {
	m.mu.Lock()
	before, had := m.held(key)
	delete(m.objects, key)
	delete(m.versions, key)
	m.mu.Unlock()
	if m.options.OfflineStore != nil {
		m.options.OfflineStore.Put(key.String(), nil)
	}
	if had {
		var gone T
		m.notify(before, gone)
	}
}

func (m *Cache[T]) notify(before, after T) {
	if m.options.OnChange != nil {
		m.options.OnChange(before, after)
	}
}

// listThenWatch turns off streaming lists, which 1.34 servers may refuse at the
// cost of a wasted request for each mirror.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }

// mirrorStore is the untyped face that a reflector writes to.
type mirrorStore[T Object] struct{ *Cache[T] }

func (s mirrorStore[T]) Add(object any) error    { s.put(object.(T)); return nil }
func (s mirrorStore[T]) Update(object any) error { s.put(object.(T)); return nil }
func (s mirrorStore[T]) Delete(object any) error { s.remove(keyOf(object.(T))); return nil }
func (s mirrorStore[T]) Resync() error           { return nil }

func (s mirrorStore[T]) Replace(objects []any, _ string) error {
	defer s.beginList()()
	listed := make(map[types.NamespacedName]bool, len(objects))
	for _, object := range objects {
		listed[keyOf(object.(T))] = true
	}
	for _, key := range s.keys() {
		if !listed[key] {
			s.remove(key)
		}
	}
	for _, object := range objects {
		s.put(object.(T))
	}
	s.markOnce.Do(func() { close(s.synced) })
	return nil
}
