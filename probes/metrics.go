package probes

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// metrics are the series of /metrics/probes. A pod's series last until it terminates, across container restarts.
type metrics struct {
	results   *prometheus.CounterVec
	durations *prometheus.HistogramVec

	// series indexes the series by pod, since DeletePartialMatch would scan those of all pods. Scheduler.mu guards it.
	series map[types.UID]sets.Set[series]
}

// A series is the labels of one result counter, without the pod's UID.
type series struct{ kind, container, pod, namespace, result string }

func newMetrics() *metrics {
	return &metrics{
		results: prometheus.NewCounterVec(prometheus.CounterOpts{Name: "prober_probe_total", Help: "Probes that counted toward a threshold, by result."},
			[]string{"probe_type", "container", "pod", "namespace", "pod_uid", "result"}),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "prober_probe_duration_seconds", Help: "How long those probes took."},
			[]string{"probe_type", "container", "pod", "namespace"}),
		series: map[types.UID]sets.Set[series]{},
	}
}

// Collector returns the series of /metrics/probes.
func (s *Scheduler) Collector() prometheus.Collector {
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		s.metrics.results.Collect(out)
		s.metrics.durations.Collect(out)
	})
}

func (m *metrics) count(t Target, kind Kind, o outcome, took time.Duration) {
	result := [...]string{succeeded: "successful", warned: "successful", failed: "failed", errored: "unknown"}[o]
	uid, s := t.Pod.UID, series{kind.String(), t.Container.Name, t.Pod.Name, t.Pod.Namespace, result}
	if m.series[uid] == nil {
		m.series[uid] = sets.New[series]()
	}
	m.series[uid].Insert(s)
	m.results.WithLabelValues(s.kind, s.container, s.pod, s.namespace, string(uid), s.result).Inc()
	m.durations.WithLabelValues(s.kind, s.container, s.pod, s.namespace).Observe(took.Seconds())
}

func (m *metrics) forget(uid types.UID) {
	for s := range m.series[uid] {
		m.results.DeleteLabelValues(s.kind, s.container, s.pod, s.namespace, string(uid), s.result)
		m.durations.DeleteLabelValues(s.kind, s.container, s.pod, s.namespace)
	}
	delete(m.series, uid)
}
