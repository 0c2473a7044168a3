package volumes

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"keelson/volumes/csi"
)

// A metricLabels is a volume's kind, as metrics name it. That of a claim is known only once it has been read.
type metricLabels struct {
	name     string
	migrated bool
}

func (s *volumeState) setPlugin(name string, migrated bool) { s.labels.Store(&metricLabels{name, migrated}) }

func pluginOf(volume *v1.Volume) string {
	switch {
	case volume.ConfigMap != nil, volume.Secret != nil, volume.DownwardAPI != nil, volume.Projected != nil:
		return strings.Replace(string(projectionOf(volume).kind), "~", "/", 1)
	case volume.EmptyDir != nil:
		return "kubernetes.io/empty-dir"
	case volume.HostPath != nil:
		return "kubernetes.io/host-path"
	case volume.Image != nil:
		return "kubernetes.io/image"
	default:
		return "N/A"
	}
}

func newOperations() *prometheus.HistogramVec {
	return prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "storage_operation_duration_seconds", Help: "How long it took to set up or release a volume.", Buckets: csi.Buckets(),
	}, []string{"volume_plugin", "operation_name", "status", "migrated"})
}

func (v *Volumes) observe(plugin, operation string, migrated bool, began time.Time, err error) {
	status := "success"
	if err != nil {
		status = "fail-unknown"
	}
	v.operations.WithLabelValues(plugin, operation, status, strconv.FormatBool(migrated)).Observe(time.Since(began).Seconds())
}

// timedSetUp counts each attempt to mount a volume, but not the refreshes that follow.
func (v *Volumes) timedSetUp(ctx context.Context, r request) (*mountedVolume, error) {
	began := time.Now()
	ready, err := v.setUp(ctx, r)
	if p := r.state.labels.Load(); r.previous == nil && ctx.Err() == nil {
		v.observe(p.name, "volume_mount", p.migrated, began, err)
	}
	return ready, err
}

func totalVolumes() *prometheus.Desc {
	return prometheus.NewDesc("volume_manager_total_volumes", "How many volumes pods ask for, and how many they have.", []string{"plugin_name", "state"}, nil)
}

// Describe is part of prometheus.Collector.
func (v *Volumes) Describe(out chan<- *prometheus.Desc) {
	v.operations.Describe(out)
	out <- totalVolumes()
}

// Collect is part of prometheus.Collector.
func (v *Volumes) Collect(out chan<- prometheus.Metric) {
	v.operations.Collect(out)
	counts := map[[2]string]float64{}
	v.mu.Lock()
	for _, p := range v.pods {
		for _, s := range p.volumes {
			name := s.labels.Load().name
			counts[[2]string{name, "desired_state_of_world"}]++
			if s.ready.Load() != nil {
				counts[[2]string{name, "actual_state_of_world"}]++
			}
		}
	}
	v.mu.Unlock()
	total := totalVolumes()
	for labels, count := range counts {
		out <- prometheus.MustNewConstMetric(total, prometheus.GaugeValue, count, strings.ToValidUTF8(labels[0], "?"), labels[1])
	}
}
