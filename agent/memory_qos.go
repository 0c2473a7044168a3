package agent

import (
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/utils/ptr"

	"keelson/agent/cgroup"
	"keelson/cri/spec"
)

func (b *builder) memoryQoS() spec.MemoryQoS {
	return spec.MemoryQoS{Gates: b.cfg.Gates, ThrottlingFactor: ptr.Deref(b.cfg.MemoryThrottlingFactor, 0), Tiered: b.cfg.TieredReservation()}
}

func warnOfIdleMemoryQoS(node spec.Node) {
	switch qos := node.MemoryQoS; {
	case !node.CgroupV2 && (qos.Tiered || qos.ThrottlingFactor > 0):
		slog.Warn("memoryReservationPolicy and memoryThrottlingFactor need cgroup v2, so memory is neither protected nor throttled")
	case qos.ThrottlingFactor > 0 && !qos.On() && !qos.Gates.TurnedOff("MemoryQoS"):
		slog.Warn("memoryThrottlingFactor has no effect yet, and will throttle new containers from Kubernetes 1.37 on", "factor", qos.ThrottlingFactor)
	}
}

func (b *builder) exportProtectedMemory(tree *cgroup.Tree) {
	b.metrics.MustRegister(
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_memory_qos_node_memory_min_bytes", Help: "The memory.min of all Guaranteed pods."},
			func() float64 { hard, _ := tree.ProtectedMemory(); return float64(hard) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_memory_qos_node_memory_low_bytes", Help: "The memory.low of all Burstable pods."},
			func() float64 { _, soft := tree.ProtectedMemory(); return float64(soft) }))
}
