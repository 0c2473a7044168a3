package pod

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
)

// resizeMetrics have stock's names, labels and buckets.
type resizeMetrics struct {
	admissions, requests, infeasible, deferredAccepted *prometheus.CounterVec
	pending                                            *prometheus.GaugeVec
	inProgress                                         prometheus.Gauge
	duration, deferredDuration                         *prometheus.HistogramVec
}

func newResizeMetrics(registry prometheus.Registerer) *resizeMetrics {
	with := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	return &resizeMetrics{
		admissions:       counter("kubelet_pod_level_resources_admission_total", "Admitted pods, by where they name resources.", "config_mode", "qos_class"),
		requests:         counter("kubelet_container_requested_resizes_total", "Requested changes to an amount of a container.", "resource", "requirement", "operation"),
		infeasible:       counter("kubelet_pod_infeasible_resizes_total", "Resizes that the node can never grant.", "reason_detail"),
		deferredAccepted: counter("kubelet_pod_deferred_accepted_resizes_total", "Resizes that were granted after a wait.", "retry_trigger"),
		pending: with.NewGaugeVec(prometheus.GaugeOpts{Name: "kubelet_pod_pending_resizes", Help: "Pods whose resize has not been granted."},
			[]string{"reason", "priority_bucket"}),
		inProgress: with.NewGauge(prometheus.GaugeOpts{Name: "kubelet_pod_in_progress_resizes", Help: "Pods whose resize has been granted and not yet applied."}),
		duration: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_pod_resize_duration_milliseconds", Help: "Time from the grant of a resize to its end, or to its first error.",
			Buckets: []float64{10, 50, 100, 500, 1000, 2000, 5000, 10000, 20000, 30000, 60000, 120000, 300000, 600000},
		}, []string{"success"}),
		deferredDuration: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_pod_deferred_resize_duration_seconds", Help: "Time that a resize was deferred.",
			Buckets: []float64{5, 10, 15, 20, 30, 45, 60, 90, 120, 150, 180, 300, 600, 1200, 1800, 3600},
		}, []string{"resolution", "priority_bucket"}),
	}
}

func (m *resizeMetrics) admitted(pod *v1.Pod) {
	var levels []string
	if podresource.IsPodLevelResourcesSet(pod) {
		levels = append(levels, "pod")
	}
	for c := range podspec.Containers(pod) {
		if len(c.Resources.Requests)+len(c.Resources.Limits) > 0 {
			levels = append(levels, "container")
			break
		}
	}
	mode := strings.Join(levels, "_and_")
	if mode != "" {
		mode += "_level"
	}
	m.admissions.WithLabelValues(mode, strings.ToLower(string(podspec.QOS(pod)))).Inc()
}

// requested counts each amount that differs between two versions of a pod.
func (m *resizeMetrics) requested(before, after *v1.Pod) {
	for old := range podspec.Containers(before) {
		c, _ := podspec.Container(after, old.Name)
		if c == nil {
			continue
		}
		for _, name := range podspec.Resizable() {
			m.requestedAmount(name, "requests", old.Resources.Requests[name], c.Resources.Requests[name])
			m.requestedAmount(name, "limits", old.Resources.Limits[name], c.Resources.Limits[name])
		}
	}
}

func (m *resizeMetrics) requestedAmount(name v1.ResourceName, requirement string, before, after resource.Quantity) {
	operation := "increase"
	switch {
	case after.Equal(before):
		return
	case before.IsZero():
		operation = "add"
	case after.IsZero():
		operation = "remove"
	case after.Cmp(before) < 0:
		operation = "decrease"
	}
	m.requests.WithLabelValues(string(name), requirement, operation).Inc()
}

// movePending counts a pod under another reason, of which "" is none.
func (m *resizeMetrics) movePending(pod *v1.Pod, from, to string) {
	if from != "" {
		m.pending.WithLabelValues(strings.ToLower(from), priorityBucket(pod)).Dec()
	}
	if to != "" {
		m.pending.WithLabelValues(strings.ToLower(to), priorityBucket(pod)).Inc()
	}
}

func priorityBucket(pod *v1.Pod) string {
	switch priority := ptr.Deref(pod.Spec.Priority, 0); {
	case priority >= 2_000_000_000:
		return "system-critical"
	case priority >= 100_000:
		return "high"
	case priority > 0:
		return "medium"
	case priority == 0:
		return "normal"
	case priority > -1000:
		return "low"
	default:
		return "very-low"
	}
}
