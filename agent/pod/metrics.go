package pod

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/internal/steps"
)

// Metrics times the actions and the starts of pods.
type Metrics struct {
	actions                                                           *actions.Metrics
	resizes                                                           *resizeMetrics
	stepDuration                                                      *prometheus.HistogramVec
	workerDuration, cgroupDuration, startDuration, totalStartDuration *prometheus.HistogramVec
	startSLIDuration                                                  *prometheus.HistogramVec
}

// NewMetrics adds the metrics of pods to a registry.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	histogram := func(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
		return promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{Name: name + "_duration_seconds", Help: help, Buckets: buckets}, labels)
	}
	long := []float64{0.5, 1, 2, 3, 4, 5, 6, 8, 10, 20, 30, 45, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600}
	return &Metrics{
		stepDuration:       histogram("keelson_pod_step", "Time of one try at a step, as `keelson why` names them.", prometheus.ExponentialBuckets(0.004, 4, 10), "step", "outcome"),
		workerDuration:     histogram("kubelet_pod_worker", "Time of one step of a pod's work.", nil, "operation_type"),
		cgroupDuration:     histogram("kubelet_cgroup_manager", "Time to set a pod's cgroup.", nil, "operation_type"),
		startDuration:      histogram("kubelet_pod_start", "Time from the node's first sight of a pod until it ran.", long),
		totalStartDuration: histogram("kubelet_pod_start_total", "Time from a pod's creation until it ran.", long),
		startSLIDuration:   histogram("kubelet_pod_start_sli", "Time from a stateless pod's creation until the watch showed it running, without pulls and init containers.", long),
		actions:            actions.NewMetrics(registry),
		resizes:            newResizeMetrics(registry),
	}
}

func pending(phase v1.PodPhase) bool { return phase == "" || phase == v1.PodPending }

func (m *Metrics) stepEnded(s *plan.State, kind plan.Kind, step steps.Step) {
	took, operation, cgroup, outcome := step.End.Sub(step.Start).Seconds(), "sync", "update", "done"
	if s.Termination() != nil {
		operation = "kill"
	} else if pending(s.Last.Phase) {
		operation, cgroup = "create", "create"
	}
	if step.Error != "" {
		outcome = "failed"
	}
	m.stepDuration.WithLabelValues(step.Kind, outcome).Observe(took)
	m.workerDuration.WithLabelValues(operation).Observe(took)
	if kind == plan.SetCgroup {
		m.cgroupDuration.WithLabelValues(cgroup).Observe(took)
	}
}

// phaseSet records how long a pod took to start, when it leaves Pending. A short pod may go straight to Succeeded.
func (m *Metrics) phaseSet(s *plan.State, before v1.PodPhase, seen time.Time) {
	if !pending(before) || s.Last.Phase != v1.PodRunning && s.Last.Phase != v1.PodSucceeded {
		return
	}
	m.startDuration.WithLabelValues().Observe(s.Now.Sub(seen).Seconds())
	if created := s.Pod.CreationTimestamp; !created.IsZero() {
		m.totalStartDuration.WithLabelValues().Observe(max(0, s.Now.Sub(created.Time).Seconds()))
	}
}
