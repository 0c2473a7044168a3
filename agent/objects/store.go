// Package objects owns the API objects that pods depend on: watched ConfigMaps, Secrets and ClusterTrustBundles,
// service account tokens, claims and their volumes. It does the job of stock's managers of the first four.
package objects

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

var errNoServer = errors.New("this node has no API server")

// A Store serves objects to pods. Callers must not change what it returns.
type Store struct {
	client *kube.Client
	// ctx is the context of watches and token requests, which outlive the calls that start them.
	ctx            context.Context
	cancel         context.CancelFunc
	running        sync.WaitGroup
	tokenRefreshes *semaphore.Weighted

	mu      sync.Mutex
	pods    map[types.UID]trackedPod
	watches map[reference]*watch
	tokens  map[types.UID]map[tokenKey]*token
	// bundles is nil while no pod uses a ClusterTrustBundle.
	bundles *bundleWatch
	// drivers is nil until a CSIDriver is first asked for.
	drivers        *kube.Cache[*storagev1.CSIDriver]
	offlineDrivers kube.OfflineStore
	driversChanged wake.Signal
}

type trackedPod struct {
	references sets.Set[reference]
	wake       func()
	offline    kube.OfflineStore
	requests   requestLimit
	// failedWrites has, for each write of the pod whose last attempt failed, the function that clears the failure.
	failedWrites map[writes.Write]func()
	// firstSecrets has the immutable Secrets as the pod first got them, before they were read again.
	// Its volumes keep those values.
	firstSecrets map[string]*v1.Secret
	// failedClaims has, by name, the claims whose status could not be written.
	failedClaims map[string]*v1.PersistentVolumeClaim
}

// New returns a store that is ready for use. With a nil client, every read fails.
func New(client *kube.Client) *Store {
	ctx, cancel := context.WithCancel(context.Background())
	return &Store{
		client: client, ctx: ctx, cancel: cancel, offlineDrivers: client.OfflineStore("csidrivers"), driversChanged: wake.New(),
		tokenRefreshes: semaphore.NewWeighted(maxTokenRefreshes),
		pods:           map[types.UID]trackedPod{},
		watches:        map[reference]*watch{},
		tokens:         map[types.UID]map[tokenKey]*token{},
	}
}

// Run stops the store's watches and requests when ctx ends.
func (s *Store) Run(ctx context.Context) error {
	<-ctx.Done()
	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.running.Wait()
	return nil
}

// Track watches every ConfigMap and Secret that a pod names, until Forget. wake,
// which must not block, is called when one of them, or a token or trust bundle of the pod, changes.
func (s *Store) Track(pod *v1.Pod, wake func()) {
	if s.client == nil {
		return
	}
	wanted := references(pod)
	s.mu.Lock()
	defer s.mu.Unlock()
	tracked, known := s.pods[pod.UID]
	if !known {
		tracked = trackedPod{
			requests: make(requestLimit, requestsPerPod), failedWrites: map[writes.Write]func(){}, failedClaims: map[string]*v1.PersistentVolumeClaim{},
			firstSecrets: map[string]*v1.Secret{},
		}
	}
	for ref := range tracked.references.Difference(wanted) {
		s.removePod(ref, pod.UID)
	}
	tracked.references, tracked.wake, tracked.offline = wanted, wake, s.openOfflineStore(pod.UID)
	s.pods[pod.UID] = tracked
	for ref := range wanted {
		s.addPod(ref, pod.UID)
	}
}

// Forget drops a pod's tokens, and removes it from its watches.
func (s *Store) Forget(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ref := range s.pods[uid].references {
		s.removePod(ref, uid)
	}
	s.leaveBundles(uid)
	for _, clearFailure := range s.pods[uid].failedWrites {
		clearFailure()
	}
	dropOffline(s.pods[uid].offline)
	delete(s.pods, uid)
	delete(s.tokens, uid)
}

// ConfigMap returns a ConfigMap, without its annotations, or a NotFound error.
func (s *Store) ConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error) {
	return read(ctx, s, reference{configMap, namespace, name}, (*kube.Client).ConfigMaps)
}

// Secret returns a Secret, without its annotations, or a NotFound error.
func (s *Store) Secret(ctx context.Context, namespace, name string) (*v1.Secret, error) {
	return read(ctx, s, reference{secret, namespace, name}, (*kube.Client).Secrets)
}

// read serves an object from its watch, or from the server if no pod names it.
func read[T kube.Object, C getter[T]](ctx context.Context, s *Store, ref reference, resource func(*kube.Client, string) C) (T, error) {
	object, named, err := s.current(ctx, ref)
	if !named {
		return getOrLoadOffline[T](ctx, s, string(ref.kind)+"/"+ref.namespace, ref.name, func(c *kube.Client) C { return resource(c, ref.namespace) })
	}
	typed, _ := object.(T)
	return typed, err
}

// spawn runs work in the background, unless the store has stopped. The caller holds mu.
func (s *Store) spawn(work func()) bool {
	if s.ctx.Err() != nil {
		return false
	}
	s.running.Go(work)
	return true
}

// wake wakes a pod's worker. The caller holds mu.
func (s *Store) wake(uid types.UID) {
	if wake := s.pods[uid].wake; wake != nil {
		wake()
	}
}

// report records the outcome of a pod's write in the list of failing writes. Forget clears a
// failure, because nothing retries the write after that. The caller holds mu.
func (s *Store) report(ctx context.Context, uid types.UID, write writes.Write, err error) {
	pod, tracked := s.pods[uid]
	if !tracked {
		return
	}
	write.Target, write.Pod = writes.API, uid
	if delete(pod.failedWrites, write); err != nil {
		pod.failedWrites[write] = func() { writes.Report(ctx, write, nil) }
	}
	writes.Report(ctx, write, err)
}
