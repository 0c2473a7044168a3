package server

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

func TestRequestsAreCountedUnderAFewLabels(t *testing.T) {
	registry := prometheus.NewRegistry()
	read := func(name string) (series []string) {
		families, err := registry.Gather()
		must(t, err)
		for _, family := range families {
			for _, m := range family.GetMetric() {
				if l := m.GetLabel(); family.GetName() == name {
					count := m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
					series = append(series, fmt.Sprintln(l[0].GetValue(), l[1].GetValue(), l[2].GetValue(), l[3].GetValue(), count))
				}
			}
		}
		return series
	}
	handler := newRequestMetrics(registry).wrap("readwrite", http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if got := read("kubelet_http_inflight_requests"); !slices.ContainsFunc(got, func(s string) bool { return strings.HasSuffix(s, " 1\n") }) {
			t.Errorf("%s is not in flight: %q", r.URL, got)
		}
	}))
	for _, line := range []string{"GET /metrics", "GET /metrics/cadvisor", "POST /exec/ns/a/c", "POST /exec/ns/b/c", "GET /metrics/x", "GET /y", "BREW /pods/"} {
		method, path, _ := strings.Cut(line, " ")
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(method, path, nil))
	}
	const want = `false GET metrics readwrite 1
false GET metrics/cadvisor readwrite 1
false GET other readwrite 2
false other pods readwrite 1
true POST exec readwrite 2
`
	for _, name := range []string{"kubelet_http_requests_total", "kubelet_http_requests_duration_seconds"} {
		if got := strings.Join(read(name), ""); got != want {
			t.Errorf("%s: got\n%swant\n%s", name, got, want)
		}
	}
	if got := strings.Join(read("kubelet_http_inflight_requests"), ""); strings.Count(got, " 0\n") != 5 {
		t.Errorf("still in flight:\n%s", got)
	}
}
