// Package kube owns the connection to the API server: typed clients for the few resources that a node uses, caches that
// list and watch them, and the event recorder.
//
// It replaces client-go's clientset and informers, which link and register every API group and so cost resident memory
// on every node.
package kube

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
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
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"

	"keelson/internal/networkpolicy"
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
	config.ContentType = cmp.Or(config.ContentType, runtime.ContentTypeProtobuf)
	metrics := newMetrics()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return meteredTransport{metrics, next} })
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("prepare the connection to %s: %w", config.Host, err)
	}
	scheme := runtime.NewScheme()
	for _, add := range groups() {
		utilruntime.Must(add(scheme))
	}
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	c := &Client{parameters: runtime.NewParameterCodec(scheme), config: config, http: httpClient, metrics: metrics}
	return c, c.setLimit(config.QPS, config.Burst)
}

func groups() map[schema.GroupVersion]func(*runtime.Scheme) error {
	return map[schema.GroupVersion]func(*runtime.Scheme) error{
		v1.SchemeGroupVersion:               v1.AddToScheme,
		authenticationv1.SchemeGroupVersion: authenticationv1.AddToScheme,
		authorizationv1.SchemeGroupVersion:  authorizationv1.AddToScheme,
		coordinationv1.SchemeGroupVersion:   coordinationv1.AddToScheme,
		discoveryv1.SchemeGroupVersion:      discoveryv1.AddToScheme,
		networkpolicy.GroupVersion():        networkpolicy.AddToScheme,
		nodev1.SchemeGroupVersion:           nodev1.AddToScheme,
		certificatesv1.SchemeGroupVersion:   certificatesv1.AddToScheme,
		certificatesVersion("v1beta1"):      addEarlyCertificates("v1beta1"),
		certificatesVersion("v1alpha1"):     addEarlyCertificates("v1alpha1"),
		resourcev1.SchemeGroupVersion:       resourcev1.AddToScheme,
		storagev1.SchemeGroupVersion:        storagev1.AddToScheme,
	}
}

// WithLimit returns a client on the same connection with a rate limit of its
// own, so that a burst of one kind of request cannot starve another. A qps of
// zero or less means no limit.
func (c *Client) WithLimit(qps float32, burst int) *Client {
	limited := *c
	_ = limited.setLimit(qps, burst) // Only a bad configuration fails, and New has rejected that.
	return &limited
}

func (c *Client) setLimit(qps float32, burst int) error {
	limiter := flowcontrol.NewFakeAlwaysRateLimiter()
	if qps > 0 {
		limiter = flowcontrol.NewTokenBucketRateLimiter(qps, max(burst, 1))
	}
	c.groups = map[schema.GroupVersion]rest.Interface{}
	for version := range groups() {
		config := rest.CopyConfig(c.config)
		config.RateLimiter = limiter
		config.GroupVersion = &version
		config.APIPath = "/apis"
		if version.Group == "" {
			config.APIPath = "/api"
		}
		if version == networkpolicy.GroupVersion() {
			config.ContentType, config.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
		}
		client, err := rest.RESTClientForConfigAndClient(config, c.http)
		if err != nil {
			return fmt.Errorf("prepare the client for %s: %w", version, err)
		}
		c.groups[version] = client
	}
	return nil
}

// Host returns the API server's address.
func (c *Client) Host() string { return c.config.Host }

// metrics count the requests to the API server, with the same metric names as client-go.
type metrics struct {
	requests  *prometheus.CounterVec
	durations *prometheus.HistogramVec
}

func newMetrics() *metrics {
	return &metrics{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{Name: "rest_client_requests_total", Help: "Requests to the API server."}, []string{"code", "method", "host"}),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "rest_client_request_duration_seconds", Help: "Time until the API server began its reply, watches aside.",
			Buckets: []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60},
		}, []string{"verb", "host"}),
	}
}

// RegisterMetrics adds the rest_client series of the client's connection to a registry.
func (c *Client) RegisterMetrics(registry prometheus.Registerer) {
	registry.MustRegister(c.metrics.requests, c.metrics.durations)
}

type meteredTransport struct {
	*metrics
	next http.RoundTripper
}

func (m meteredTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	began, code := time.Now(), "<error>"
	reply, err := m.next.RoundTrip(request)
	if err == nil {
		code = strconv.Itoa(reply.StatusCode)
	}
	m.requests.WithLabelValues(code, request.Method, request.URL.Host).Inc()
	if request.URL.Query().Get("watch") != "true" {
		m.durations.WithLabelValues(request.Method, request.URL.Host).Observe(time.Since(began).Seconds())
	}
	return reply, err
}

// WrappedRoundTripper lets client-go unwrap the transport to close its connections.
func (m meteredTransport) WrappedRoundTripper() http.RoundTripper { return m.next }
