package proxy

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

// metrics are kube-proxy's, under its names, so that dashboards carry over.
type metrics struct {
	registry *prometheus.Registry
	// iptables is nil in other modes, and before the first sync.
	iptables atomic.Pointer[iptables.Stats]

	syncTime, fullSyncTime, partialSyncTime, programmingTime, cleanTime *prometheus.HistogramVec
	lastSync, lastQueued, noLocalEndpoints                              *prometheus.GaugeVec
	failures, partialFailures, deletedFlows, healthz, livez             *prometheus.CounterVec
	serviceChanges, endpointChanges                                     prometheus.Counter
	servicesPending, endpointsPending                                   prometheus.Gauge

	// Only the sync loop uses these.
	families      sets.Set[ipfamily.Family]       // that have ever had a frontend
	failingFamily ipfamily.Family                 // whose rules cannot be written, or zero
	dropping      map[service.Address]localPolicy // frontends under a Local policy with no endpoint here
}

// A localPolicy is the Local traffic policy of one Service port. Several frontends can share it.
type localPolicy struct {
	service, policy string
	family          ipfamily.Family
}

func newMetrics(mode string) *metrics {
	const prefix, family = "kubeproxy_", "ip_family"
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	histogram := func(name, help string, buckets []float64) *prometheus.HistogramVec {
		return promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{Name: prefix + name, Help: help, Buckets: buckets}, []string{family})
	}
	gauge := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return promauto.With(registry).NewGaugeVec(prometheus.GaugeOpts{Name: prefix + name, Help: help}, labels)
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: prefix + name, Help: help}, labels)
	}
	short := prometheus.ExponentialBuckets(0.001, 2, 15)
	long := slices.Concat([]float64{0.25, 0.5}, prometheus.LinearBuckets(1, 1, 59), prometheus.LinearBuckets(60, 5, 12), prometheus.LinearBuckets(120, 30, 7))
	m := &metrics{
		registry:         registry,
		syncTime:         histogram("sync_proxy_rules_duration_seconds", "Time to write rules.", short),
		fullSyncTime:     histogram("sync_full_proxy_rules_duration_seconds", "Time to write all rules.", short),
		partialSyncTime:  histogram("sync_partial_proxy_rules_duration_seconds", "Time to write the rules of one change.", short),
		programmingTime:  histogram("network_programming_duration_seconds", "Time from a change of a pod or Service to its rules.", long),
		cleanTime:        histogram("conntrack_reconciler_sync_duration_seconds", "Time to look for stale UDP flows.", short),
		lastSync:         gauge("sync_proxy_rules_last_timestamp_seconds", "When the rules were last known to be up to date.", family),
		lastQueued:       gauge("sync_proxy_rules_last_queued_timestamp_seconds", "When the rules last needed a change.", family),
		noLocalEndpoints: gauge("sync_proxy_rules_no_local_endpoints_total", "Service ports with a Local policy and endpoints only elsewhere.", "traffic_policy", family),
		deletedFlows:     counter("conntrack_reconciler_deleted_entries_total", "Stale UDP flows deleted.", family),
		healthz:          counter("proxy_healthz_total", "Replies to /healthz.", "code"),
		livez:            counter("proxy_livez_total", "Replies to /livez.", "code"),
		serviceChanges:   counter("sync_proxy_rules_service_changes_total", "Changes of Services seen.").WithLabelValues(),
		endpointChanges:  counter("sync_proxy_rules_endpoint_changes_total", "Changes of EndpointSlices seen.").WithLabelValues(),
		servicesPending:  gauge("sync_proxy_rules_service_changes_pending", "Changes of Services that wait.").WithLabelValues(),
		endpointsPending: gauge("sync_proxy_rules_endpoint_changes_pending", "Changes of EndpointSlices that wait.").WithLabelValues(),
		families:         sets.New[ipfamily.Family](),
		dropping:         map[service.Address]localPolicy{},
	}
	if mode == "iptables" {
		registry.MustRegister(prometheus.CollectorFunc(m.collectIPTables))
		m.failures = counter("sync_proxy_rules_iptables_restore_failures_total", "Failures to write rules.", family)
		m.partialFailures = counter("sync_proxy_rules_iptables_partial_restore_failures_total", "Failures to write the rules of one change.", family)
	} else {
		m.failures = counter("sync_proxy_rules_"+strings.TrimSuffix(mode, "-host")+"_sync_failures_total", "Failures to write rules.", family)
	}
	return m
}

// collectIPTables reads the packet counters from the kernel at each scrape, and leaves out one that cannot be read.
func (m *metrics) collectIPTables(out chan<- prometheus.Metric) {
	stats := m.iptables.Load()
	if stats == nil {
		return
	}
	total := prometheus.NewDesc("kubeproxy_sync_proxy_rules_iptables_total", "Rules in the proxy's chains.", []string{"table", "ip_family"}, nil)
	last := prometheus.NewDesc("kubeproxy_sync_proxy_rules_iptables_last", "Rules that the last sync wrote.", []string{"table", "ip_family"}, nil)
	for _, t := range stats.Tables {
		out <- prometheus.MustNewConstMetric(total, prometheus.GaugeValue, float64(t.Total), t.Name, t.Family.String())
		out <- prometheus.MustNewConstMetric(last, prometheus.GaugeValue, float64(t.Last), t.Name, t.Family.String())
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second) // less than Prometheus's default for a whole scrape
	defer cancel()
	count := func(name, help string, counter iptables.Counter) {
		if packets, err := counter.Read(ctx); err == nil {
			out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, nil), prometheus.CounterValue, float64(packets))
		} else {
			slog.Debug("Cannot read a packet counter", "err", err)
		}
	}
	count("kubeproxy_iptables_ct_state_invalid_dropped_packets_total", "Packets dropped because conntrack marked them invalid.", stats.InvalidDropped)
	count("kubeproxy_iptables_localhost_nodeports_accepted_packets_total", "First packets of connections to NodePorts on localhost.", stats.LocalhostAccepted)
}

// familiesOf returns the families that a change touches.
func familiesOf(change service.Change) []ipfamily.Family {
	var found []ipfamily.Family
	for _, family := range []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6} {
		if slices.ContainsFunc(change.Changed, func(f service.Frontend) bool { return f.Family() == family }) ||
			slices.ContainsFunc(change.Removed, func(a service.Address) bool { return a.Family() == family }) {
			found = append(found, family)
		}
	}
	return found
}

// queued records a change that the sync loop has taken, before it is applied.
func (m *metrics) queued(change service.Change) {
	for _, family := range familiesOf(change) {
		m.families.Insert(family)
		m.lastQueued.WithLabelValues(family.String()).SetToCurrentTime()
	}
	for _, address := range change.Removed {
		delete(m.dropping, address)
	}
	for _, f := range change.Changed {
		delete(m.dropping, f.Address)
		if f.Drop && f.Kind == service.ClusterIP {
			m.dropping[f.Address] = localPolicy{f.Service, "internal", f.Family()}
		} else if f.Drop {
			m.dropping[f.Address] = localPolicy{f.Service, "external", f.Family()}
		}
	}
}

// synced records that a change was written to the kernel.
func (m *metrics) synced(dataplane service.Dataplane, change service.Change, full bool, start time.Time, triggers []trigger) {
	if d, ok := dataplane.(*iptables.Dataplane); ok {
		m.iptables.Store(d.Stats())
	}
	took, byKind := time.Since(start).Seconds(), m.partialSyncTime
	if full {
		byKind = m.fullSyncTime
	}
	for _, family := range familiesOf(change) {
		m.syncTime.WithLabelValues(family.String()).Observe(took)
		byKind.WithLabelValues(family.String()).Observe(took)
	}
	for _, t := range triggers {
		m.programmingTime.WithLabelValues(t.family.String()).Observe(time.Since(t.at).Seconds())
	}
	counts := map[localPolicy]float64{}
	for p := range sets.New(slices.Collect(maps.Values(m.dropping))...) {
		counts[localPolicy{policy: p.policy, family: p.family}]++
	}
	for family := range m.families {
		for _, policy := range []string{"internal", "external"} {
			m.noLocalEndpoints.WithLabelValues(policy, family.String()).Set(counts[localPolicy{policy: policy, family: family}])
		}
	}
	m.upToDate()
}

func (m *metrics) upToDate() {
	for family := range m.families {
		if family != m.failingFamily {
			m.lastSync.WithLabelValues(family.String()).SetToCurrentTime()
		}
	}
}

// outage records that no rule of a family can be written.
func (m *metrics) outage(family ipfamily.Family) {
	m.failingFamily = family
	m.failures.WithLabelValues(family.String()).Inc()
}

func (m *metrics) failed(change service.Change, full bool) {
	for _, family := range familiesOf(change) {
		m.failures.WithLabelValues(family.String()).Inc()
		if !full && m.partialFailures != nil {
			m.partialFailures.WithLabelValues(family.String()).Inc()
		}
	}
}

func (m *metrics) cleaned(family ipfamily.Family, deleted int, took time.Duration) {
	m.cleanTime.WithLabelValues(family.String()).Observe(took.Seconds())
	m.deletedFlows.WithLabelValues(family.String()).Add(float64(deleted))
}
