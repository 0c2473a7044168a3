package policy

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"keelson/network/pod/policy/table"
)

// Drops is a prometheus.Collector of the kernel's counters. It has no series while there is no table.
type Drops struct{}

func dropsDescription() *prometheus.Desc {
	return prometheus.NewDesc("keelson_network_policy_dropped_packets_total",
		"Packets that network policies dropped: for a pod's ingress or egress, or because an address was closed.", []string{"reason"}, nil)
}

// Describe implements prometheus.Collector.
func (Drops) Describe(out chan<- *prometheus.Desc) { out <- dropsDescription() }

// Collect implements prometheus.Collector.
func (Drops) Collect(out chan<- prometheus.Metric) {
	for reason, count := range table.Dropped(context.Background()) {
		out <- prometheus.MustNewConstMetric(dropsDescription(), prometheus.CounterValue, float64(count), reason)
	}
}
