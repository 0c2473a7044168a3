package proxy

import (
	"regexp"
	"testing"
)

func TestMetricNamesNeedNoQuotingInAnyMode(t *testing.T) {
	plain := regexp.MustCompile(`^\w+$`)
	for _, choice := range selectableModes() {
		m := newMetrics(choice.name)
		m.failures.WithLabelValues("IPv4").Inc()
		families, err := m.registry.Gather()
		must(t, err)
		for _, family := range families {
			if !plain.MatchString(family.GetName()) {
				t.Errorf("mode %s has the metric %q", choice.name, family.GetName())
			}
		}
	}
}
