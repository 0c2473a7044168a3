package kube

import (
	"context"
	"maps"
	"math"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"keelson/internal/wake"
)

// pageSize is large because each page of a list takes one token from the rate limiter, and the proxy half gets only
// five tokens a second.
const pageSize = 5000

// A Source lists and watches one resource.
type Source[L runtime.Object] interface {
	List(ctx context.Context, options metav1.ListOptions) (L, error)
	Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error)
}

// CacheOptions select the objects that a Cache holds, and its callbacks.
type CacheOptions[T Object] struct {
	FieldSelector string
	LabelSelector string
	// Trim, if set, removes unneeded fields from an object before it is stored. Managed fields are always removed.
	Trim func(T)
	// OnChange is called after each change, in order, and must not block. before is nil for an added object, and after
	// is nil for a deleted one.
	OnChange func(before, after T)
	// VersionsOnly makes the cache store only each object's resource version, for a caller that keeps its own state. Get and
	// List then return nothing, and OnChange's before has only a namespace, name and resource version.
	VersionsOnly bool
	// OnList is called with true before the changes of a full list, and with false after them. In between, the objects
	// may be a mixture that the cluster never had.
	OnList func(applying bool)
	// OnError is called for each failed list or watch request. The request is retried.
	OnError func(error)
	// OnCurrent is called with true once a watch delivers changes as they happen, and with false when that watch ends.
	OnCurrent func(bool)
	// OfflineStore, if set, gets a copy of each object, and supplies the first list while the node is offline.
	OfflineStore OfflineStore
}

// A Cache keeps a local copy of API objects by list and watch, like an informer without indexes or resyncs. Callers
// must not modify the objects.
type Cache[T Object] struct {
	options        CacheOptions[T]
	source         *cache.ListWatch
	synced, listed *wake.Latch
	// replacing is held while a full list is applied, so that one from the offline store and one from the
	// API server cannot interleave.
	replacing sync.Mutex

	mu      sync.RWMutex
	objects map[types.NamespacedName]T
	// versions holds the resource versions in place of objects, if VersionsOnly is set.
	versions map[types.NamespacedName]string
}

// NewCache returns an empty cache. Run fills it.
func NewCache[T Object, L runtime.Object](source Source[L], options CacheOptions[T]) *Cache[T] {
	if options.OnChange == nil {
		options.OnChange = func(T, T) {}
	}
	c := &Cache[T]{
		options: options, synced: wake.NewLatch(), listed: wake.NewLatch(),
		objects: map[types.NamespacedName]T{}, versions: map[types.NamespacedName]string{},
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
	var justListed atomic.Bool
	c.source = &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			// Always list at the newest version. With version 0, a lagging server may omit objects, which would look
			// deleted. Any other version, combined with a page size, means exactly that version, and a server that has
			// restarted refuses to watch from it.
			o.ResourceVersion = ""
			list, err := source.List(ctx, selected(o))
			justListed.Store(err == nil)
			return list, reported(ctx, err)
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			w, err := source.Watch(ctx, selected(o))
			if followsList := justListed.Swap(false); err == nil && options.OnCurrent != nil {
				w = newReportingWatch(w, followsList, options.OnCurrent)
			}
			return w, reported(ctx, err)
		},
	}
	return c
}

// Run lists and watches until ctx ends.
func (c *Cache[T]) Run(ctx context.Context) error {
	if c.options.OfflineStore != nil {
		var loading sync.WaitGroup
		defer loading.Wait()
		loading.Go(func() { c.loadOffline(ctx) })
	}
	// The reflector must not log: OnError's owner decides which failures to log.
	quiet := logr.Discard()
	var kind T
	reflector := cache.NewReflectorWithOptions(listThenWatch{c.source}, kind, reflectorStore[T]{c}, cache.ReflectorOptions{
		Logger:          &quiet,
		MinWatchTimeout: 30 * time.Minute,
		// The first retries are quick because the node authorizer may grant access to an object a moment after the pod
		// is bound. The cap is low so that the watch resumes soon after an outage.
		Backoff: &wait.Backoff{Duration: 10 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: math.MaxInt32, Cap: 3 * time.Second},
	})
	reflector.WatchListPageSize = pageSize
	reflector.RunWithContext(logr.NewContext(ctx, quiet))
	return nil
}

// Synced is closed once the first full list has been applied, whether from the API server or the offline store.
func (c *Cache[T]) Synced() <-chan struct{} { return c.synced.Done() }

// Listed is closed once the first full list from the API server has been applied.
func (c *Cache[T]) Listed() <-chan struct{} { return c.listed.Done() }

// Get returns one object. The namespace is empty for kinds that have none.
func (c *Cache[T]) Get(namespace, name string) (T, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	object, ok := c.objects[types.NamespacedName{Namespace: namespace, Name: name}]
	return object, ok
}

// List returns all objects, in no order.
func (c *Cache[T]) List() []T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.objects))
}

func keyOf(object metav1.Object) types.NamespacedName {
	return types.NamespacedName{Namespace: object.GetNamespace(), Name: object.GetName()}
}

// lookupLocked returns the stored object or, if VersionsOnly is set, a stub with its name and version. c.mu must be held.
func (c *Cache[T]) lookupLocked(key types.NamespacedName) (object T, found bool) {
	version, versionOnly := c.versions[key]
	if !versionOnly {
		object, found = c.objects[key]
		return object, found
	}
	object = newObject[T]()
	object.SetNamespace(key.Namespace)
	object.SetName(key.Name)
	object.SetResourceVersion(version)
	return object, true
}

// newObject allocates the struct that T points to.
func newObject[T Object]() T { return reflect.New(reflect.TypeFor[T]().Elem()).Interface().(T) }

func (c *Cache[T]) put(object T) {
	object.SetManagedFields(nil)
	if c.options.Trim != nil {
		c.options.Trim(object)
	}
	c.mu.Lock()
	before, found := c.lookupLocked(keyOf(object))
	if found && before.GetResourceVersion() == object.GetResourceVersion() && (c.options.VersionsOnly || before.GetUID() == object.GetUID()) {
		c.mu.Unlock()
		return
	}
	if c.options.VersionsOnly {
		c.versions[keyOf(object)] = object.GetResourceVersion()
	} else {
		c.objects[keyOf(object)] = object
	}
	c.mu.Unlock()
	SaveOffline(c.options.OfflineStore, keyOf(object).String(), object)
	c.options.OnChange(before, object)
}

func (c *Cache[T]) remove(key types.NamespacedName) {
	c.mu.Lock()
	before, found := c.lookupLocked(key)
	delete(c.objects, key)
	delete(c.versions, key)
	c.mu.Unlock()
	if c.options.OfflineStore != nil {
		c.options.OfflineStore.Put(key.String(), nil)
	}
	if found {
		var gone T
		c.options.OnChange(before, gone)
	}
}

// listThenWatch turns off streaming lists. A 1.34 server may refuse them, which wastes one request for each cache.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }

// reflectorStore adapts a Cache to cache.ReflectorStore.
type reflectorStore[T Object] struct{ *Cache[T] }

func (s reflectorStore[T]) Add(object any) error    { s.put(object.(T)); return nil }
func (s reflectorStore[T]) Update(object any) error { s.put(object.(T)); return nil }
func (s reflectorStore[T]) Delete(object any) error { s.remove(keyOf(object.(T))); return nil }
func (s reflectorStore[T]) Resync() error           { return nil }

func (s reflectorStore[T]) Replace(objects []any, _ string) error {
	offline := s.options.OfflineStore
	if offline != nil {
		offline.MarkOnline()
	}
	s.replacing.Lock()
	defer s.replacing.Unlock()
	if s.options.OnList != nil {
		s.options.OnList(true)
		defer s.options.OnList(false)
	}
	listed := make(map[string]bool, len(objects))
	for _, object := range objects {
		listed[keyOf(object.(T)).String()] = true
	}
	s.mu.RLock()
	keys := slices.AppendSeq(slices.Collect(maps.Keys(s.objects)), maps.Keys(s.versions))
	s.mu.RUnlock()
	for _, key := range keys {
		if !listed[key.String()] {
			s.remove(key)
		}
	}
	for _, object := range objects {
		s.put(object.(T))
	}
	s.synced.Open()
	if offline != nil {
		offline.Retain(listed)
	}
	s.listed.Open()
	return nil
}
