// Package kube owns the connection to the API server: typed clients for the few resources that a node uses, caches that
// list and watch them, and the event recorder.
//
// It replaces client-go's clientset and informers, which link and register every API group and so cost resident memory
// on every node.
package kube

import (
	"fmt"
	"net/http"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	nodev1 "k8s.io/api/node/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
)

// A Client reaches the API server over one connection, under one rate limit.
type Client struct {
	parameters  runtime.ParameterCodec
	config      *rest.Config
	http        *http.Client
	metrics     *metrics
	groups      map[schema.GroupVersion]rest.Interface
	openOffline func(name string) OfflineStore
}

// New prepares a client. It makes no request.
func New(config *rest.Config) (*Client, error) {
	config = rest.CopyConfig(config)
	if config.ContentType == "" {
		config.ContentType = runtime.ContentTypeProtobuf
	}
	metrics := newMetrics()
	config.Wrap(metrics.wrap)
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("prepare the connection to %s: %w", config.Host, err)
	}
	scheme := runtime.NewScheme()
	for _, add := range groups() {
		if err := add(scheme); err != nil {
			return nil, err
		}
	}
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	c := &Client{parameters: runtime.NewParameterCodec(scheme), config: config, http: httpClient, metrics: metrics}
	return c.WithLimit(config.QPS, config.Burst)
}

func groups() map[schema.GroupVersion]func(*runtime.Scheme) error {
	return map[schema.GroupVersion]func(*runtime.Scheme) error{
		v1.SchemeGroupVersion:               v1.AddToScheme,
		authenticationv1.SchemeGroupVersion: authenticationv1.AddToScheme,
		authorizationv1.SchemeGroupVersion:  authorizationv1.AddToScheme,
		coordinationv1.SchemeGroupVersion:   coordinationv1.AddToScheme,
		discoveryv1.SchemeGroupVersion:      discoveryv1.AddToScheme,
		nodev1.SchemeGroupVersion:           nodev1.AddToScheme,
		certificatesv1.SchemeGroupVersion:   certificatesv1.AddToScheme,
		resourcev1.SchemeGroupVersion:       resourcev1.AddToScheme,
		storagev1.SchemeGroupVersion:        storagev1.AddToScheme,
	}
}

// WithLimit returns a client on the same connection with a rate limit of its
// own, so that a burst of one kind of request cannot starve another. A qps of
// zero or less means no limit.
func (c *Client) WithLimit(qps float32, burst int) (*Client, error) {
	limiter := flowcontrol.NewFakeAlwaysRateLimiter()
	if qps > 0 {
		limiter = flowcontrol.NewTokenBucketRateLimiter(qps, max(burst, 1))
	}
	limited := *c
	limited.groups = map[schema.GroupVersion]rest.Interface{}
	for version := range groups() {
		config := rest.CopyConfig(c.config)
		config.RateLimiter = limiter
		config.GroupVersion = &version
		config.APIPath = "/apis"
		if version.Group == "" {
			config.APIPath = "/api"
		}
		client, err := rest.RESTClientForConfigAndClient(config, c.http)
		if err != nil {
			return nil, fmt.Errorf("prepare the client for %s: %w", version, err)
		}
		limited.groups[version] = client
	}
	return &limited, nil
}

// Host returns the API server's address.
func (c *Client) Host() string { return c.config.Host }
