package node

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

// startupMetrics times a new node's way from its boot to Ready. As in stock, the series stay 0 unless this process
// creates the Node. Only the goroutine that registers the Node and writes its status calls the methods.
type startupMetrics struct {
	beforeStart, beforeRegistration, registration, afterRegistration, total prometheus.Gauge

	// uptime is the machine's at the time started.
	uptime                     time.Duration
	started, tried, registered time.Time
	done                       bool
}

func newStartupMetrics(registry prometheus.Registerer, uptime time.Duration) *startupMetrics {
	gauge := func(stage, help string) prometheus.Gauge {
		return promauto.With(registry).NewGauge(prometheus.GaugeOpts{Name: "kubelet_node_startup_" + stage + "duration_seconds", Help: help})
	}
	return &startupMetrics{
		beforeStart:        gauge("pre_kubelet_", "Time from the boot until the agent started."),
		beforeRegistration: gauge("pre_registration_", "Time from the agent's start until it first tried to create the Node."),
		registration:       gauge("registration_", "Time from that try until the Node was created."),
		afterRegistration:  gauge("post_registration_", "Time from the Node's creation until it was Ready."),
		total:              gauge("", "Time from the boot until the Node was Ready."),
		uptime:             uptime, started: time.Now(),
	}
}

func uptime() time.Duration {
	var up unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) // every served kernel has this clock
	return time.Duration(up.Nano())
}

func (m *startupMetrics) registrationBegan() { m.tried = time.Now() }

func (m *startupMetrics) nodeCreated(node *v1.Node) {
	m.registered = time.Now()
	m.beforeStart.Set(m.uptime.Seconds())
	m.beforeRegistration.Set(m.tried.Sub(m.started).Seconds())
	m.registration.Set(m.registered.Sub(m.tried).Seconds())
	m.statusWritten(node)
}

func (m *startupMetrics) statusWritten(node *v1.Node) {
	if m.done || m.registered.IsZero() || Condition(node, v1.NodeReady).Status != v1.ConditionTrue {
		return
	}
	m.done = true
	m.afterRegistration.Set(time.Since(m.registered).Seconds())
	m.total.Set((m.uptime + time.Since(m.started)).Seconds())
}

func registerCgroupVersion(registry prometheus.Registerer, m machineInfo) {
	version := 1.0
	if m.cgroupV2 {
		version = 2
	}
	promauto.With(registry).NewGauge(prometheus.GaugeOpts{Name: "kubelet_cgroup_version", Help: "The version of the host's cgroups."}).Set(version)
}
