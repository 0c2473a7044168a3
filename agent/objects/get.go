package objects

import (
	"context"
	"errors"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

const (
	requestTimeout = 15 * time.Second
	// lagLimit is how long a refusal is retried, in case the API server's caches do not yet have the
	// pod's binding to this node.
	lagLimit = 5 * time.Second
)

func (s *Store) ServiceAccount(ctx context.Context, namespace, name string) (*v1.ServiceAccount, error) {
	return getOrLoadOffline(ctx, s, "serviceaccount/"+namespace, name, func(c *kube.Client) getter[*v1.ServiceAccount] { return c.ServiceAccounts(namespace) })
}

func (s *Store) RuntimeClass(ctx context.Context, name string) (*nodev1.RuntimeClass, error) {
	return getOrLoadOffline(ctx, s, "runtimeclass", name, func(c *kube.Client) getter[*nodev1.RuntimeClass] { return c.RuntimeClasses() })
}

// PersistentVolumeClaim reads a claim from the server. A node may not watch one.
func (s *Store) PersistentVolumeClaim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error) {
	claim, err := getOrLoadOffline(ctx, s, "persistentvolumeclaim/"+namespace, name, func(c *kube.Client) getter[*v1.PersistentVolumeClaim] { return c.PersistentVolumeClaims(namespace) })
	if err == nil {
		s.clearObsoleteFailure(ctx, claim)
	}
	return claim, err
}

// PersistentVolume reads a PersistentVolume from the server. A node may not watch one.
func (s *Store) PersistentVolume(ctx context.Context, name string) (*v1.PersistentVolume, error) {
	return getOrLoadOffline(ctx, s, "persistentvolume", name, func(c *kube.Client) getter[*v1.PersistentVolume] { return c.PersistentVolumes() })
}

// CSIDriver returns the spec of a CSIDriver, or nil if there is none. The first call starts a
// watch, so a node without CSI drivers has none.
func (s *Store) CSIDriver(ctx context.Context, name string) (*storagev1.CSIDriverSpec, error) {
	if s.client == nil {
		return nil, errNoServer
	}
	s.mu.Lock()
	drivers := s.drivers
	if drivers == nil {
		drivers = kube.NewCache(s.client.CSIDrivers(), kube.CacheOptions[*storagev1.CSIDriver]{
			Trim:         func(driver *storagev1.CSIDriver) { driver.Annotations = nil },
			OnChange:     func(_, _ *storagev1.CSIDriver) { s.driversChanged.Send() },
			OfflineStore: s.offlineDrivers,
		})
		s.drivers = drivers
		s.spawn(func() { _ = drivers.Run(s.ctx) }) // it retries until the store stops
	}
	s.mu.Unlock()
	select {
	case <-drivers.Synced():
	case <-time.After(requestTimeout):
		return nil, errors.New("the API server has not listed the CSIDrivers yet")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if driver, ok := drivers.Get("", name); ok {
		return &driver.Spec, nil
	}
	return nil, nil
}

// CSIDriversChanged receives a value after a change in the watch that CSIDriver starts. It has one receiver.
func (s *Store) CSIDriversChanged() <-chan struct{} { return s.driversChanged }

// VolumeAttachment reads a VolumeAttachment from the server. A node may not watch one. It is never
// saved offline: by the next boot the volume may be attached elsewhere.
func (s *Store) VolumeAttachment(ctx context.Context, name string) (*storagev1.VolumeAttachment, error) {
	return get(ctx, s.client, name, func(c *kube.Client) getter[*storagev1.VolumeAttachment] { return c.VolumeAttachments() })
}

type getter[T kube.Object] interface {
	Get(ctx context.Context, name string, options metav1.GetOptions) (T, error)
}

func get[T kube.Object, C getter[T]](ctx context.Context, client *kube.Client, name string, resource func(*kube.Client) C) (T, error) {
	var none T
	if client == nil {
		return none, errNoServer
	}
	object, err := retryOnLag(ctx, func(ctx context.Context) (T, error) {
		return resource(client).Get(ctx, name, metav1.GetOptions{})
	})
	if err != nil {
		return none, err
	}
	return object, nil
}

// retryOnLag makes a request, and retries it for up to lagLimit while its error is one that mayBeLag recognises.
func retryOnLag[T any](ctx context.Context, request func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	began := time.Now()
	backoff := wake.Backoff(4*time.Millisecond, time.Second)
	for {
		reply, err := request(ctx)
		if !mayBeLag(err) || time.Since(began) >= lagLimit || !wake.Sleep(ctx, backoff.Step(), nil) {
			return reply, err
		}
	}
}

// mayBeLag recognises the errors of an API server whose caches lag behind a pod's binding:
// Forbidden from the node authorizer, and NotFound for the pod of a token request.
func mayBeLag(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsNotFound(err) {
		details := status.Status().Details
		return details != nil && (details.Kind == "pod" || details.Kind == "pods")
	}
	return apierrors.IsForbidden(err)
}

const (
	// requestsPerPod bounds one pod's requests in flight. All pods share the client's rate
	// limit, and would otherwise queue behind one that names hundreds of objects.
	requestsPerPod = 8
	// slowRequest is when a request stops counting, so that the timeouts of a server that does not
	// answer overlap instead of adding up.
	slowRequest = time.Second
)

// A requestLimit is a semaphore for one pod's requests. A nil one has no limit.
type requestLimit chan struct{}

// acquire waits until a request may be made or ctx ends, and returns the function to call after it.
func (l requestLimit) acquire(ctx context.Context) (done func()) {
	if l == nil {
		return func() {}
	}
	select {
	case l <- struct{}{}:
	case <-ctx.Done():
		return func() {}
	}
	release := sync.OnceFunc(func() { <-l })
	timer := time.AfterFunc(slowRequest, release)
	return func() {
		timer.Stop()
		release()
	}
}
