package images

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// metrics have the names and labels of stock's.
type metrics struct {
	requests, checks, providerErrors *prometheus.CounterVec
	pullTimes, providerTimes         *prometheus.HistogramVec
}

// newMetrics registers nothing if registry is nil.
func newMetrics(registry prometheus.Registerer, r *records) *metrics {
	factory := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_imagemanager_ondisk_pulledrecords", Help: "Images that have a record of who may use them."},
		func() float64 { pulled, _ := r.counts(); return float64(pulled) })
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_imagemanager_ondisk_pullintents", Help: "Pulls with a pod's own credentials whose outcome is not recorded yet."},
		func() float64 { _, intents := r.counts(); return float64(intents) })
	return &metrics{
		requests:       counter("kubelet_image_manager_ensure_image_requests_total", "Times that a pod needed an image.", "pull_policy", "present_locally", "pull_required"),
		checks:         counter("kubelet_imagemanager_image_mustpull_checks_total", "Checks of whether a pod may use an image that is present.", "result"),
		providerErrors: counter("kubelet_credential_provider_plugin_errors_total", "Runs of a credential provider that failed.", "plugin_name"),
		pullTimes: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_image_pull_duration_seconds", Help: "How long a pod waited for a pull that succeeded.",
			Buckets: []float64{1, 5, 10, 20, 30, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600},
		}, []string{"image_size_in_bytes"}),
		providerTimes: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_credential_provider_plugin_duration", Help: "How many seconds a credential provider ran.",
		}, []string{"plugin_name"}),
	}
}

// sizeLabel returns the range of sizes that an image falls in.
func sizeLabel(bytes uint64) string {
	const gib = 1 << 10 // in MiB
	if bytes == 0 {
		return "N/A"
	}
	lower := "0"
	for _, upper := range []struct {
		mebibytes uint64
		text      string
	}{
		{10, "10MB"}, {100, "100MB"}, {500, "500MB"}, {gib, "1GB"}, {5 * gib, "5GB"}, {10 * gib, "10GB"},
		{20 * gib, "20GB"}, {30 * gib, "30GB"}, {40 * gib, "40GB"}, {60 * gib, "60GB"}, {100 * gib, "100GB"},
	} {
		if bytes <= upper.mebibytes<<20 {
			return lower + "-" + upper.text
		}
		lower = upper.text
	}
	return "GT" + lower
}
