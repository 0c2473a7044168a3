package podsapi

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc/status"
)

type metrics struct {
	calls, lists, gets, watches *prometheus.CounterVec
	dropped                     prometheus.Counter
}

func newMetrics(registry prometheus.Registerer) metrics {
	calls := func(name, help string) *prometheus.CounterVec {
		return promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"server_api_version", "status_code"})
	}
	return metrics{
		calls:   calls("kubelet_pod_requests_total", "Calls to the Pods API."),
		lists:   calls("kubelet_pod_requests_list_total", "Calls to ListPods."),
		gets:    calls("kubelet_pod_requests_get_total", "Calls to GetPod."),
		watches: calls("kubelet_pod_requests_watch_total", "Calls to WatchPods that have ended."),
		dropped: promauto.With(registry).NewCounter(prometheus.CounterOpts{
			Name: "kubelet_pod_watch_events_dropped_total", Help: "Watches of the Pods API that were ended for falling behind.",
		}),
	}
}

func (m metrics) count(kind *prometheus.CounterVec, err error) {
	code := status.Code(err).String()
	m.calls.WithLabelValues("v1alpha1", code).Inc()
	kind.WithLabelValues("v1alpha1", code).Inc()
}
