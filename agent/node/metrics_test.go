package node

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
)

func TestOnlyANewNodesStartIsTimedAndOnlyOnce(t *testing.T) {
	ready := &v1.Node{Status: v1.NodeStatus{Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue}}}}
	// The order is that of the names: total, post_registration, pre_kubelet, pre_registration, registration.
	for isNew, want := range map[bool][]float64{true: {115, 12, 100, 1, 2}, false: {0, 0, 0, 0, 0}} {
		synctest.Test(t, func(t *testing.T) {
			registry := prometheus.NewRegistry()
			m := newStartupMetrics(registry, 100*time.Second)
			time.Sleep(time.Second)
			m.registrationBegan()
			time.Sleep(2 * time.Second)
			if isNew {
				m.nodeCreated(&v1.Node{})
			}
			for _, node := range []*v1.Node{{}, ready, ready} {
				time.Sleep(6 * time.Second)
				m.statusWritten(node)
			}
			families, err := registry.Gather()
			equal(t, "the error", err, nil)
			var got []float64
			for _, family := range families {
				got = append(got, family.GetMetric()[0].GetGauge().GetValue())
			}
			equal(t, "the durations", got, want)
		})
	}
}
