package pod

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

func readyPod() *v1.Pod {
	return &v1.Pod{
		Spec:   v1.PodSpec{Containers: []v1.Container{{Name: "app"}}},
		Status: v1.PodStatus{Conditions: []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}}},
	}
}

func TestAnObserverSeesNoStaleReadinessAndNoOrphan(t *testing.T) {
	pod := readyPod()
	if got := (&snapshot{pod: pod}).observed().Status; got.Phase != v1.PodPending || got.Conditions[0].Status != v1.ConditionFalse {
		t.Errorf("a pod that does not run: %+v", got)
	}
	if got := (&snapshot{pod: pod, admitted: true}).observed().Status; got.Conditions[0].Status != v1.ConditionTrue {
		t.Errorf("a pod that runs: %+v", got)
	}
	if (&snapshot{pod: pod, gone: true}).observed() != nil || (&snapshot{pod: &v1.Pod{}}).observed() != nil {
		t.Error("a pod that no source has is observed")
	}
}

func TestPodsAreCountedByTheirWorkers(t *testing.T) {
	p, registry := NewPool(), prometheus.NewRegistry()
	registry.MustRegister(p.Collector())
	for i, v := range []*snapshot{
		{pod: readyPod(), admitted: true, gone: true}, {pod: readyPod(), admitted: true},
		{pod: readyPod(), admitted: true, released: true}, {pod: &v1.Pod{}, gone: true},
	} {
		w := &worker{static: i == 0}
		w.snapshot.Store(v)
		p.workers[types.UID(fmt.Sprint(i))] = w
	}
	families, err := registry.Gather()
	var got []string
	for _, family := range families {
		for _, m := range family.Metric {
			text := fmt.Sprint(m.Gauge.GetValue(), " ", family.GetName())
			for _, label := range m.Label {
				text += " " + label.GetValue()
			}
			if m.Gauge.GetValue() > 0 {
				got = append(got, strings.TrimSpace(text))
			}
		}
	}
	const want = "1 kubelet_active_pods, 2 kubelet_desired_pods, 1 kubelet_working_pods desired sync, 1 kubelet_working_pods desired terminated, " +
		"1 kubelet_working_pods orphan terminating true, 1 kubelet_working_pods runtime_only terminating unknown"
	if err != nil || strings.Join(got, ", ") != want {
		t.Errorf("got %q, %v", got, err)
	}
}
