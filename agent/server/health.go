package server

import (
	"fmt"
	"io"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
)

func (s *Server) healthRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", route(s.healthz))
	mux.Handle("GET /healthz/syncloop", route(s.healthz))
	mux.HandleFunc("GET /healthz/ping", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") })
	return mux
}

func (s *Server) healthz(w http.ResponseWriter, _ *http.Request) error {
	err := s.healthy()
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
		registry: prometheus.NewRegistry(),
		last:     prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "kubernetes_healthcheck", Help: "1 if the check last passed, or else 0."}, []string{"name", "type"}),
		total:    prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubernetes_healthchecks_total", Help: "Results of the check."}, []string{"name", "type", "status"}),
	}
	c.registry.MustRegister(c.last, c.total, startTime())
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
