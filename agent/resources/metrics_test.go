package resources

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/topology"
)

func TestTriesAtPinningAndAligningAreCounted(t *testing.T) {
	n := newNode(t, regular(1, 1, 1, 4), setup{
		Settings: cpus.Settings{Options: cpus.Options{FullPCPUsOnly: true, AlignByUncoreCache: true}}, policy: topology.Restricted, podScope: true, memory: true,
	})
	o, registry := n.options, prometheus.NewRegistry()
	o.Metrics = registry
	n.metrics = newMetrics(o)
	pod := podOf("fits", "app 2")
	same(t, "whole cores", n.admit(pod), "")
	same(t, "half a core", n.admit(podOf("odd", "app 1")), topology.ReasonSMT)
	same(t, "too many", n.admit(podOf("large", "app 64")), topology.ReasonAffinity)
	pod.Status.ContainerStatuses = []v1.ContainerStatus{{ContainerID: "containerd://x"}}
	same(t, "after a restart, which is not counted", n.admit(pod), "")
	for _, reason := range []string{"OutOfcpu", "OutOfmemory", "NodeAffinity"} {
		n.Rejected(podOf("huge", "app 64"), reason)
	}

	families, err := registry.Gather()
	must(t, err)
	var got strings.Builder
	for _, family := range families {
		got.WriteString("\n" + strings.TrimPrefix(family.GetName(), "kubelet_"))
		for _, m := range family.Metric {
			fmt.Fprint(&got, " ", m.GetCounter().GetValue()+m.GetGauge().GetValue()+float64(m.GetHistogram().GetSampleCount()))
		}
	}
	// The boundaries come in the order container and pod on a NUMA node, core, cache.
	same(t, "series", got.String(), `
container_aligned_compute_resources_count 0 2 1 1
container_aligned_compute_resources_failure_count 0 1 1 0
cpu_manager_allocation_per_numa 2
cpu_manager_pinning_errors_total 2
cpu_manager_pinning_requests_total 3
memory_manager_pinning_errors_total 1
memory_manager_pinning_requests_total 2
topology_manager_admission_duration_ms 3
topology_manager_admission_errors_total 2
topology_manager_admission_requests_total 3`)
}
