package volumes

import (
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"keelson/volumes/csi"
)

type metricLabels struct {
	plugin   string
	migrated bool
}

func (s *volumeState) setPlugin(name pluginName, migrated bool) {
	s.labels.Store(&metricLabels{string(name), migrated})
}

func newOperations() *prometheus.HistogramVec {
	return prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "storage_operation_duration_seconds", Help: "How long it took to set up or release a volume.", Buckets: csi.Buckets(),
	}, []string{"volume_plugin", "operation_name", "status", "migrated"})
}

func newWaits() *prometheus.HistogramVec {
	return prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "volume_operation_total_seconds", Help: "How long a pod waited for a volume, over all attempts.", Buckets: csi.Buckets(),
	}, []string{"plugin_name", "operation_name"})
}

func (v *Volumes) observe(plugin, operation string, migrated bool, began time.Time, err error) {
	status := "success"
	if err != nil {
		status = "fail-unknown"
	}
	v.operations.WithLabelValues(plugin, operation, status, strconv.FormatBool(migrated)).Observe(time.Since(began).Seconds())
}

var totalVolumes = prometheus.NewDesc("volume_manager_total_volumes", "How many volumes pods ask for, and how many they have.", []string{"plugin_name", "state"}, nil)

func (v *Volumes) Describe(out chan<- *prometheus.Desc) {
	v.operations.Describe(out)
	v.waits.Describe(out)
	out <- totalVolumes
}

func (v *Volumes) Collect(out chan<- prometheus.Metric) {
	v.operations.Collect(out)
	v.waits.Collect(out)
	counts := map[[2]string]float64{}
	for _, s := range v.allVolumes() {
		name := s.labels.Load().plugin
		counts[[2]string{name, "desired_state_of_world"}]++
		if s.ready.Load() != nil {
			counts[[2]string{name, "actual_state_of_world"}]++
		}
	}
	for labels, count := range counts {
		out <- prometheus.MustNewConstMetric(totalVolumes, prometheus.GaugeValue, count, strings.ToValidUTF8(labels[0], "?"), labels[1])
	}
}
