package usage

import (
	_ "embed"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/test/harness/lab"
)

//go:embed testdata/kube-prometheus.txt
var kubePrometheus string

// A metric is a name on one of the kubelet's routes, or on the route "proxy".
type metric struct{ route, name string }

// consumedMetrics lists what kube-prometheus and metrics-server read, and the probes' counter.
func consumedMetrics() []metric {
	all := []metric{
		{"metrics/probes", "prober_probe_total"},
		{"metrics/resource", "pod_cpu_usage_seconds_total"},
		{"metrics/resource", "container_start_time_seconds"},
	}
	for line := range strings.Lines(kubePrometheus) {
		if route, name, _ := strings.Cut(strings.TrimSpace(line), " "); route != "#" {
			all = append(all, metric{route, name})
		}
	}
	return all
}

// An exemption says why the stock node may lack a metric. Nothing exempts Keelson from one that stock serves.
type exemption struct {
	reason string
	// varies is set if the metric depends on the host or on what happened before. Otherwise stock must lack it.
	varies bool
}

// exemptions is the whole list, by the metric's name.
func exemptions() map[string]exemption {
	var (
		removed        = exemption{reason: "Kubernetes 1.34 no longer has it"}
		clientRotation = exemption{reason: "it needs rotateCertificates, which these nodes do not set"}
		serverRotation = exemption{reason: "it needs serverTLSBootstrap, which these nodes do not set"}
		blockIO        = exemption{reason: "it needs a kernel that counts block I/O for each cgroup", varies: true}
		endpointChange = exemption{reason: "it appears once an EndpointSlice has changed", varies: true}
	)
	return map[string]exemption{
		"kubelet_node_config_error":                                  removed,
		"storage_operation_errors_total":                             removed,
		"kubelet_certificate_manager_client_expiration_renew_errors": clientRotation,
		"kubelet_certificate_manager_client_ttl_seconds":             clientRotation,
		"kubelet_certificate_manager_server_ttl_seconds":             serverRotation,
		"kubelet_server_expiration_renew_errors":                     serverRotation,
		"container_fs_reads_bytes_total":                             blockIO,
		"container_fs_reads_total":                                   blockIO,
		"container_fs_writes_bytes_total":                            blockIO,
		"container_fs_writes_total":                                  blockIO,
		"kubeproxy_network_programming_duration_seconds_bucket":      endpointChange,
		"kubeproxy_network_programming_duration_seconds_count":       endpointChange,

		"kubelet_evictions":                       {reason: "it appears with the first eviction, and this suite causes none"},
		"kubelet_runtime_operations_errors_total": {reason: "it appears once a CRI call has failed", varies: true},
	}
}

func TestEachExemptionNamesAComparedMetric(t *testing.T) {
	for name := range exemptions() {
		if !slices.ContainsFunc(consumedMetrics(), func(m metric) bool { return m.name == name }) {
			t.Errorf("%s is exempt, but is not among the metrics that are compared", name)
		}
	}
}

// compareMetrics checks that both nodes serve each consumed metric, with the same label names.
func (f fixture) compareMetrics(keelson, stock *lab.Node) {
	f.Helper()
	scrapes, compared := map[string][2]scrape{}, 0
	for _, m := range consumedMetrics() {
		if _, have := scrapes[m.route]; !have {
			scrapes[m.route] = [2]scrape{f.scrape(keelson, m.route), f.scrape(stock, m.route)}
		}
		got, want := scrapes[m.route][0][m.name], scrapes[m.route][1][m.name]
		switch e, exempt := exemptions()[m.name]; {
		case len(want) == 0 && exempt:
			f.Logf("Stock has no %s on %s: %s", m.name, m.route, e.reason)
		case len(want) == 0:
			f.Errorf("stock has no %s on %s, and no exemption says why", m.name, m.route)
		case exempt && !e.varies:
			f.Errorf("stock has %s on %s: remove its exemption", m.name, m.route)
		case len(got) == 0:
			f.Errorf("Keelson has no %s on %s", m.name, m.route)
		case !slices.Equal(labelNames(got), labelNames(want)):
			f.Errorf("%s on %s has the labels %v, but on stock %v", m.name, m.route, labelNames(got), labelNames(want))
		default:
			compared++
		}
	}
	if compared < 40 {
		f.Errorf("only %d metrics were found on both nodes", compared)
	}
}

func labelNames(samples []sample) []string {
	names := sets.New[string]()
	for _, s := range samples {
		names = names.Union(sets.KeySet(s.labels))
	}
	return sets.List(names)
}
