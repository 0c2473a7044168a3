package kube

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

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

// RegisterMetrics adds the rest_client series of the client's connection to a registry. A nil client has none.
func (c *Client) RegisterMetrics(registry prometheus.Registerer) {
	if c != nil {
		registry.MustRegister(c.metrics.requests, c.metrics.durations)
	}
}

func (m *metrics) wrap(next http.RoundTripper) http.RoundTripper { return meteredTransport{m, next} }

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
