package probes

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
)

// metrics are the series of /metrics/probes. A pod's last until it ends, through its containers' restarts.
type metrics struct {
	results   *prometheus.CounterVec
	durations *prometheus.HistogramVec

	// pods are those with series. Scheduler.mu guards it.
	pods map[types.UID]types.NamespacedName
}

func newMetrics() *metrics {
	return &metrics{
		results: prometheus.NewCounterVec(prometheus.CounterOpts{Name: "prober_probe_total", Help: "Probes that counted toward a threshold, by result."},
			[]string{"probe_type", "container", "pod", "namespace", "pod_uid", "result"}),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "prober_probe_duration_seconds", Help: "How long those probes took."},
			[]string{"probe_type", "container", "pod", "namespace"}),
		pods: map[types.UID]types.NamespacedName{},
	}
}

// Collector returns the series of /metrics/probes.
func (s *Scheduler) Collector() prometheus.Collector { return s.metrics }

func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	m.results.Describe(out)
	m.durations.Describe(out)
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	m.results.Collect(out)
	m.durations.Collect(out)
}

func (m *metrics) count(t Target, kind Kind, v verdict, took time.Duration) {
	result := [...]string{succeeded: "successful", warned: "successful", failed: "failed", errored: "unknown"}[v]
	m.pods[t.Pod.UID] = types.NamespacedName{Namespace: t.Pod.Namespace, Name: t.Pod.Name}
	m.results.WithLabelValues(kind.String(), t.Container.Name, t.Pod.Name, t.Pod.Namespace, string(t.Pod.UID), result).Inc()
	m.durations.WithLabelValues(kind.String(), t.Container.Name, t.Pod.Name, t.Pod.Namespace).Observe(took.Seconds())
}

func (m *metrics) forget(uid types.UID) {
	if name, counted := m.pods[uid]; counted {
		delete(m.pods, uid)
		m.results.DeletePartialMatch(prometheus.Labels{"pod_uid": string(uid)})
		m.durations.DeletePartialMatch(prometheus.Labels{"pod": name.Name, "namespace": name.Namespace})
	}
}
