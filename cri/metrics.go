package cri

import (
	"context"
	"path"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// runtimeConfigRequiredFrom is the stock release that is due to refuse a runtime without the call RuntimeConfig.
// Older releases name earlier ones, which were put off.
const runtimeConfigRequiredFrom = "1.38.0"

// metrics count the calls to the runtime, under the kubelet's names.
type metrics struct {
	// operations has stock's name for each call that it counts.
	operations                   map[string]string
	calls, errors, sandboxErrors *prometheus.CounterVec
	durations, sandboxDurations  *prometheus.HistogramVec
	listDurations, listIntervals prometheus.Histogram
	lastList                     prometheus.Gauge
	losingSupport                *prometheus.GaugeVec
}

func newMetrics() *metrics {
	const operation, handler = "operation_type", "runtime_handler"
	counter := func(name, help, label string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_" + name, Help: help}, []string{label})
	}
	histogram := func(name, help string, buckets []float64) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: "kubelet_" + name, Help: help, Buckets: buckets}
	}
	return &metrics{
		operations: map[string]string{
			"Version": "version", "Status": "status", "RuntimeConfig": "runtime_config", "UpdateRuntimeConfig": "update_runtime_config",
			"RunPodSandbox": "run_podsandbox", "StopPodSandbox": "stop_podsandbox", "RemovePodSandbox": "remove_podsandbox",
			"PodSandboxStatus": "podsandbox_status", "ListPodSandbox": "list_podsandbox", "UpdatePodSandboxResources": "update_podsandbox_resources",
			"CreateContainer": "create_container", "StartContainer": "start_container", "StopContainer": "stop_container",
			"RemoveContainer": "remove_container", "ListContainers": "list_containers", "ContainerStatus": "container_status",
			"UpdateContainerResources": "update_container", "ReopenContainerLog": "reopen_container_log",
			"ContainerStats": "container_stats", "CheckpointContainer": "checkpoint_container",
			"ExecSync": "exec_sync", "Exec": "exec", "Attach": "attach", "PortForward": "port_forward",
			"ListImages": "list_images", "ImageStatus": "image_status", "PullImage": "pull_image", "RemoveImage": "remove_image", "ImageFsInfo": "image_fs_info",
		},
		calls:            counter("runtime_operations_total", "Calls to the runtime.", operation),
		errors:           counter("runtime_operations_errors_total", "Calls to the runtime that failed.", operation),
		sandboxErrors:    counter("run_podsandbox_errors_total", "Failures to run a sandbox.", handler),
		durations:        prometheus.NewHistogramVec(histogram("runtime_operations_duration_seconds", "Time of a call to the runtime.", prometheus.ExponentialBuckets(.005, 2.5, 14)), []string{operation}),
		sandboxDurations: prometheus.NewHistogramVec(histogram("run_podsandbox_duration_seconds", "Time to run a sandbox.", nil), []string{handler}),
		listDurations:    prometheus.NewHistogram(histogram("pleg_relist_duration_seconds", "Time to list all that the runtime holds.", nil)),
		listIntervals:    prometheus.NewHistogram(histogram("pleg_relist_interval_seconds", "Time between those lists.", slices.Concat(prometheus.DefBuckets, []float64{35, 60}))),
		lastList:         prometheus.NewGauge(prometheus.GaugeOpts{Name: "kubelet_pleg_last_seen_seconds", Help: "When a list last succeeded, in seconds since 1970."}),
		losingSupport:    prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "kubelet_cri_losing_support", Help: "1 if the runtime is too old for the stock kubelet of a coming version."}, []string{"version"}),
	}
}

// RegisterMetrics registers the metrics of the client's calls and of its Watcher's relists.
func (c *Client) RegisterMetrics(registry prometheus.Registerer) {
	m := c.metrics
	registry.MustRegister(m.calls, m.errors, m.sandboxErrors, m.durations, m.sandboxDurations, m.listDurations, m.listIntervals, m.lastList, m.losingSupport)
}

func (m *metrics) intercept(ctx context.Context, method string, request, reply any, connection *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	began := time.Now()
	err := invoke(ctx, method, request, reply, connection, options...)
	record := func(label string, durations *prometheus.HistogramVec, errors *prometheus.CounterVec) {
		durations.WithLabelValues(label).Observe(time.Since(began).Seconds())
		// The series is created at the first call, so that the first failure shows as an increase.
		if failures := errors.WithLabelValues(label); err != nil {
			failures.Inc()
		}
	}
	if operation, counted := m.operations[path.Base(method)]; counted {
		m.calls.WithLabelValues(operation).Inc()
		record(operation, m.durations, m.errors)
	}
	if run, ok := request.(*rt.RunPodSandboxRequest); ok {
		record(run.GetRuntimeHandler(), m.sandboxDurations, m.sandboxErrors)
	}
	return err
}

// observeRelist records the PLEG metrics of one relist. previous is nil for the first.
func (m *metrics) observeRelist(previous *time.Time, began time.Time, err error) {
	m.listDurations.Observe(time.Since(began).Seconds())
	if previous != nil {
		m.listIntervals.Observe(began.Sub(*previous).Seconds())
	}
	if err == nil {
		m.lastList.SetToCurrentTime()
	}
}
