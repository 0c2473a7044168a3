package objects

import (
	"context"
	"errors"
	"time"

	v1 "k8s.io/api/core/v1"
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
