package server

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// A client chooses its request's path and method, so only these become label values. Any other is "other".
var (
	countedPaths = []string{
		"attach", "checkpoint", "configz", "containerLogs", "debug", "exec", "flagz", "healthz", "logs", "metrics", "metrics/cadvisor",
		"metrics/probes", "metrics/resource", "pods", "portForward", "run", "runningpods", "stats", "statusz",
	}
	countedMethods = []string{"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE"}
)

// requestMetrics counts and times the requests to the kubelet API and the read-only port.
type requestMetrics struct {
	total    *prometheus.CounterVec
	inFlight *prometheus.GaugeVec
	duration *prometheus.HistogramVec
}

func newRequestMetrics(registry prometheus.Registerer) requestMetrics {
	factory, labels := promauto.With(registry), []string{"method", "path", "server_type", "long_running"}
	return requestMetrics{
		total:    factory.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_http_requests_total", Help: "Requests that have arrived."}, labels),
		inFlight: factory.NewGaugeVec(prometheus.GaugeOpts{Name: "kubelet_http_inflight_requests", Help: "Requests that are being answered."}, labels),
		duration: factory.NewHistogramVec(prometheus.HistogramOpts{Name: "kubelet_http_requests_duration_seconds", Help: "Time to answer a request."}, labels),
	}
}

func (m requestMetrics) wrap(serverType string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		path := pathLabel(r.URL.Path)
		// Stock does not count port-forward as long-running.
		long := path == "exec" || path == "attach" || path == "debug"
		labels := []string{knownOrOther(countedMethods, r.Method), path, serverType, strconv.FormatBool(long)}
		began, inFlight := time.Now(), m.inFlight.WithLabelValues(labels...)
		m.total.WithLabelValues(labels...).Inc()
		inFlight.Inc()
		defer func() {
			inFlight.Dec()
			m.duration.WithLabelValues(labels...).Observe(time.Since(began).Seconds())
		}()
		next.ServeHTTP(w, r)
	})
}

// pathLabel returns a path's first element or, below /metrics, its first two.
func pathLabel(path string) string {
	first, rest, nested := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	if first == "metrics" && nested {
		second, _, _ := strings.Cut(rest, "/")
		first += "/" + second
	}
	return knownOrOther(countedPaths, first)
}

func knownOrOther(known []string, value string) string {
	if i := slices.Index(known, value); i >= 0 {
		return known[i] // not value, which would keep the whole request line in memory
	}
	return "other"
}
