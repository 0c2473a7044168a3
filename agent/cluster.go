package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/objects"
	"keelson/agent/pod/publisher"
	"keelson/internal/kube"
)

const apiTimeout = 30 * time.Second

// cluster is the API server as pods need it. Its client is nil on a node without one.
type cluster struct {
	client   *kube.Client
	objects  *objects.Store
	services *kube.Cache[*v1.Service]
}

func (b *builder) cluster() *cluster {
	if b.client == nil {
		return &cluster{}
	}
	services := kube.NewCache(b.client.Services(""), kube.CacheOptions[*v1.Service]{
		FieldSelector: "spec.clusterIP!=" + v1.ClusterIPNone,
		OfflineStore:  b.client.OfflineStore("service-links"),
		// Only what a container's environment shows is kept.
		Trim: func(service *v1.Service) {
			service.Labels, service.Annotations, service.OwnerReferences = nil, nil, nil
			service.Spec = v1.ServiceSpec{ClusterIP: service.Spec.ClusterIP, Ports: service.Spec.Ports}
			service.Status = v1.ServiceStatus{}
		},
	})
	b.run(services.Run)
	return &cluster{b.client, b.objects, services}
}

func (c *cluster) Pods(namespace string) publisher.API {
	if c.client == nil {
		return nil // and no pod is ever stored, so nothing is written
	}
	return c.client.Pods(namespace)
}

func (c *cluster) Services(ctx context.Context, wait bool) ([]*v1.Service, error) {
	if c.client == nil {
		return nil, nil
	}
	if wait {
		select {
		case <-c.services.Synced():
		case <-time.After(apiTimeout):
			return nil, errors.New("the environment needs the cluster's Services, which the API server has not listed yet")
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return c.services.List(), nil
}

func (c *cluster) RuntimeHandler(ctx context.Context, name string) (string, error) {
	if c.client == nil {
		return "", fmt.Errorf("RuntimeClass %q cannot be read without an API server", name)
	}
	class, err := c.objects.RuntimeClass(ctx, name)
	if err != nil {
		return "", err
	}
	return class.Handler, nil
}
