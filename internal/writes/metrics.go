package writes

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"
)

func descriptions() (failing, failures *prometheus.Desc) {
	labels := []string{"target", "kind"}
	return prometheus.NewDesc("keelson_failing_writes", "Writes to the API server or the kernel that keep failing.", labels, nil),
		prometheus.NewDesc("keelson_write_failures_total", "Failed tries of writes to the API server or the kernel.", labels, nil)
}

// Describe implements prometheus.Collector.
func (f *Failures) Describe(out chan<- *prometheus.Desc) {
	failing, failures := descriptions()
	out <- failing
	out <- failures
}

// Collect implements prometheus.Collector. A kind of write has no series until it first fails.
func (f *Failures) Collect(out chan<- prometheus.Metric) {
	failing, failures := descriptions()
	now := map[Write]int{}
	for _, failure := range f.List() {
		now[Write{Target: failure.Target, Kind: failure.Kind}]++
	}
	f.mu.Lock()
	totals := maps.Clone(f.totals)
	f.mu.Unlock()
	for w, total := range totals {
		out <- prometheus.MustNewConstMetric(failing, prometheus.GaugeValue, float64(now[w]), string(w.Target), w.Kind)
		out <- prometheus.MustNewConstMetric(failures, prometheus.CounterValue, float64(total), string(w.Target), w.Kind)
	}
}
