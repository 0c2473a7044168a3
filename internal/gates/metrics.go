package gates

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

// Collector returns the series kubernetes_feature_enabled, for the gates that concern a node in the current release.
func (s Set) Collector() prometheus.Collector {
	desc := prometheus.NewDesc("kubernetes_feature_enabled", "1 if a feature gate is on, or else 0.", []string{"name", "stage"}, nil)
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for name, g := range table() {
			stage, value := strings.ToUpper(g.stageIn(s.Current.Release()).name), 0.0
			if on, _ := s.lookUp(name); on {
				value = 1
			}
			if stage != "" {
				// Stock's label for a stable gate is empty.
				out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, name, strings.TrimPrefix(stage, "STABLE"))
			}
		}
	})
}
