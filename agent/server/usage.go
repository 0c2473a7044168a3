package server

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// usageTimeout ends a request that waits for the runtime's first answer, before its scraper gives up.
const usageTimeout = 8 * time.Second

// Usage is what the node and its pods use. A method that fails has written nothing.
type Usage interface {
	Summary(ctx context.Context, brief bool) (*statsapi.Summary, error)
	WriteResource(ctx context.Context, w io.Writer) error
	WriteCAdvisor(ctx context.Context, w io.Writer) error
}

func (s *Server) usageRoutes(usage Usage, probes prometheus.Collector) map[string]http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(probes, startTime())
	return map[string]http.Handler{
		"GET /stats/summary":    summary(usage),
		"GET /metrics/resource": s.packer.wrap(scrape(usage.WriteResource)),
		"GET /metrics/cadvisor": s.packer.wrap(scrape(usage.WriteCAdvisor)),
		"GET /metrics/probes":   s.serveRegistry(registry),
	}
}

func (s *Server) serveRegistry(registry prometheus.Gatherer) http.Handler {
	return s.packer.wrap(promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, DisableCompression: true}))
}

func startTime() prometheus.Collector {
	gauge := prometheus.NewGauge(prometheus.GaugeOpts{Name: "process_start_time_seconds", Help: "When the agent started, in seconds since 1970."})
	gauge.SetToCurrentTime()
	return gauge
}

func summary(usage Usage) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
		defer cancel()
		figures, err := usage.Summary(ctx, r.URL.Query().Get("only_cpu_and_memory") == "true")
		if err != nil {
			return err
		}
		return writeJSON(w, figures)
	}
}

func scrape(write func(context.Context, io.Writer) error) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), usageTimeout)
		defer cancel()
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		return write(ctx, w)
	}
}

// checks are the results of /healthz, which /metrics/slis serves.
type checks struct {
	registry *prometheus.Registry
	last     *prometheus.GaugeVec
	total    *prometheus.CounterVec
}

func newChecks() *checks {
	c := &checks{
		registry: prometheus.NewRegistry(),
		last:     prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "kubernetes_healthcheck", Help: "1 if the check last passed, or else 0."}, []string{"name", "type"}),
		total:    prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubernetes_healthchecks_total", Help: "Results of the check."}, []string{"name", "type", "status"}),
	}
	c.registry.MustRegister(c.last, c.total, startTime())
	return c
}

func (c *checks) record(name string, err error) {
	passed, status := 1.0, "success"
	if err != nil {
		passed, status = 0, "error"
	}
	c.last.WithLabelValues(name, "healthz").Set(passed)
	c.total.WithLabelValues(name, "healthz", status).Inc()
}
