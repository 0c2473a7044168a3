package proxy

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

// counterTimeout is less than Prometheus's default timeout for a whole scrape.
const counterTimeout = 5 * time.Second

// iptablesMetrics exist only in iptables mode. The packet counters are read from the kernel at each scrape.
type iptablesMetrics struct {
	total, last, invalid, localhost *prometheus.Desc
	stats                           atomic.Pointer[iptables.Stats] // nil before the first sync
}

func newIPTablesMetrics() *iptablesMetrics {
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("kubeproxy_"+name, help, labels, nil)
	}
	return &iptablesMetrics{
		total:     describe("sync_proxy_rules_iptables_total", "Rules in the proxy's chains.", "table", "ip_family"),
		last:      describe("sync_proxy_rules_iptables_last", "Rules that the last sync wrote.", "table", "ip_family"),
		invalid:   describe("iptables_ct_state_invalid_dropped_packets_total", "Packets dropped because conntrack marked them invalid."),
		localhost: describe("iptables_localhost_nodeports_accepted_packets_total", "First packets of connections to NodePorts on localhost."),
	}
}

// observe stores the statistics of a back end that has just written its rules, if it has any.
func (m *iptablesMetrics) observe(dataplane service.Dataplane) {
	if d, ok := dataplane.(interface{ Stats() *iptables.Stats }); ok {
		m.stats.Store(d.Stats())
	}
}

// Describe implements prometheus.Collector.
func (m *iptablesMetrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{m.total, m.last, m.invalid, m.localhost} {
		out <- desc
	}
}

// Collect implements prometheus.Collector. It leaves out a counter that cannot be read.
func (m *iptablesMetrics) Collect(out chan<- prometheus.Metric) {
	stats := m.stats.Load()
	if stats == nil {
		return
	}
	for _, t := range stats.Tables {
		out <- prometheus.MustNewConstMetric(m.total, prometheus.GaugeValue, float64(t.Total), t.Name, t.Family.String())
		out <- prometheus.MustNewConstMetric(m.last, prometheus.GaugeValue, float64(t.Last), t.Name, t.Family.String())
	}
	ctx, cancel := context.WithTimeout(context.Background(), counterTimeout)
	defer cancel()
	count := func(desc *prometheus.Desc, read func(context.Context) (uint64, error)) {
		if packets, err := read(ctx); err == nil {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(packets))
		} else {
			slog.Debug("Cannot read a packet counter", "err", err)
		}
	}
	count(m.invalid, stats.InvalidDropped)
	count(m.localhost, stats.LocalhostAccepted)
}
