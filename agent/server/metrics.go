package server

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// usageTimeout fails a request that is waiting for the runtime's first response before the scraper itself times out.
const usageTimeout = 8 * time.Second

// Usage reports the resource usage of the node and its pods. A method that fails has written nothing.
type Usage interface {
	Summary(ctx context.Context, brief bool) (*statsapi.Summary, error)
	WriteResource(ctx context.Context, w io.Writer) error
	WriteCAdvisor(ctx context.Context, w io.Writer) error
}

func (s *Server) serveRegistry(registry prometheus.Gatherer) http.Handler {
	return s.gzip.wrap(promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, DisableCompression: true}))
}

// registryOf returns the registry of a route under /metrics/, which like stock's also reports the start time.
func registryOf(collectors ...prometheus.Collector) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors...)
	promauto.With(registry).NewGauge(prometheus.GaugeOpts{
		Name: "process_start_time_seconds", Help: "When the agent started, in seconds since 1970.",
	}).SetToCurrentTime()
	return registry
}

func (s *Server) healthz(w http.ResponseWriter, _ *http.Request) error {
	err := s.Healthy()
	s.slis.record("ping", nil)
	s.slis.record("syncloop", err)
	if err != nil {
		return fmt.Errorf("healthz check failed: %w", err)
	}
	_, _ = io.WriteString(w, "ok")
	return nil
}

// sliMetrics count the results of /healthz, for /metrics/slis.
type sliMetrics struct {
	registry *prometheus.Registry
	last     *prometheus.GaugeVec
	total    *prometheus.CounterVec
}

func newSLIMetrics() *sliMetrics {
	c := &sliMetrics{
		last:  prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "kubernetes_healthcheck", Help: "1 if the check last passed, or else 0."}, []string{"name", "type"}),
		total: prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubernetes_healthchecks_total", Help: "Results of the check."}, []string{"name", "type", "status"}),
	}
	c.registry = registryOf(c.last, c.total)
	return c
}

func (c *sliMetrics) record(name string, err error) {
	passed, status := 1.0, "success"
	if err != nil {
		passed, status = 0, "error"
	}
	c.last.WithLabelValues(name, "healthz").Set(passed)
	c.total.WithLabelValues(name, "healthz", status).Inc()
}

func (s *Server) summary(w http.ResponseWriter, r *http.Request) error {
	ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
	defer cancel()
	summary, err := s.Usage.Summary(ctx, r.URL.Query().Get("only_cpu_and_memory") == "true")
	if err != nil {
		return err
	}
	return writeJSON(w, summary)
}

// serveUsage serves the metrics that a method of Usage writes.
func (s *Server) serveUsage(write func(context.Context, io.Writer) error) http.Handler {
	return s.gzip.wrap(route(func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
		defer cancel()
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		return write(ctx, w)
	}))
}
