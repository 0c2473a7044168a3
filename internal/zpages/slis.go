package zpages

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// NewRegistry returns the registry of a route under /metrics/, which like stock's also reports the start time.
func NewRegistry(collectors ...prometheus.Collector) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors...)
	promauto.With(registry).NewGauge(prometheus.GaugeOpts{
		Name: "process_start_time_seconds", Help: "When the agent started, in seconds since 1970.",
	}).SetToCurrentTime()
	return registry
}

// SLIs count the results of /healthz, for /metrics/slis.
type SLIs struct {
	prometheus.Gatherer
	last  *prometheus.GaugeVec
	total *prometheus.CounterVec
}

// NewSLIs returns SLIs with no result yet.
func NewSLIs() *SLIs {
	s := &SLIs{
		last:  prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "kubernetes_healthcheck", Help: "1 if the check last passed, or else 0."}, []string{"name", "type"}),
		total: prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubernetes_healthchecks_total", Help: "Results of the check."}, []string{"name", "type", "status"}),
	}
	s.Gatherer = NewRegistry(s.last, s.total)
	return s
}

// Record counts one result of a check.
func (s *SLIs) Record(check string, err error) {
	passed, status := 1.0, "success"
	if err != nil {
		passed, status = 0, "error"
	}
	s.last.WithLabelValues(check, "healthz").Set(passed)
	s.total.WithLabelValues(check, "healthz", status).Inc()
}
