package proxy

import (
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/iptables"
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

func TestIPTablesMetricsAppearOnceThereAreStatistics(t *testing.T) {
	m := newMetrics("iptables")
	m.iptables.Store(&iptables.Stats{Tables: []iptables.TableStats{{Family: ipfamily.IPv4, Name: "nat", Total: 7, Last: 2}}})
	reply := httptest.NewRecorder()
	promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}).ServeHTTP(reply, httptest.NewRequest("GET", "/metrics", nil))
	for _, want := range []string{
		`kubeproxy_sync_proxy_rules_iptables_total{ip_family="IPv4",table="nat"} 7`,
		`kubeproxy_sync_proxy_rules_iptables_last{ip_family="IPv4",table="nat"} 2`,
		"kubeproxy_iptables_ct_state_invalid_dropped_packets_total 0",
		"kubeproxy_iptables_localhost_nodeports_accepted_packets_total 0",
	} {
		if !strings.Contains(reply.Body.String(), want) {
			t.Errorf("the metrics lack %s", want)
		}
	}
}
