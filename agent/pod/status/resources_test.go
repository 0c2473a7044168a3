package status

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
)

func limitedTo(memory string) *v1.ResourceRequirements {
	list := v1.ResourceList{v1.ResourceMemory: resource.MustParse(memory)}
	return &v1.ResourceRequirements{Requests: list, Limits: list}
}

func TestThePodsResourcesAreThoseOfItsCgroup(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Pod.Spec.Overhead, s.Pod.Spec.Resources = limitedTo("1Mi").Requests, limitedTo("8Mi")
	s.Cgroup = s.Pod.DeepCopy()
	s.Pod.Spec.Resources = limitedTo("4Mi")
	if got := Compute(s, onNode); got.Resources != nil || got.AllocatedResources != nil {
		t.Errorf("an older release shows %v and %v", got.Resources, got.AllocatedResources)
	}
	newer := onNode
	newer.PodResources = true
	got := Compute(s, newer)
	if !plan.SameSize(*got.Resources, *limitedTo("9Mi")) || got.AllocatedResources.Memory().String() != "5Mi" {
		t.Errorf("the pod has %v, and is allocated %v", got.Resources, got.AllocatedResources)
	}
	if back := PodLevelResources(s.Pod, &got, nil); !plan.SameSize(*back, *limitedTo("8Mi")) {
		t.Errorf("read back as %v", back)
	}
}

func TestWhatAnEarlierAgentGaveAtPodLevel(t *testing.T) {
	pod, none := &v1.Pod{Spec: v1.PodSpec{Resources: limitedTo("4Mi")}}, &v1.ResourceRequirements{}
	pod.Generation = 2
	for name, test := range map[string]struct {
		status             v1.PodStatus
		checkpointed, want *v1.ResourceRequirements
	}{
		"the resize is done":       {v1.PodStatus{ObservedGeneration: 2, Resources: limitedTo("4Mi")}, limitedTo("1Mi"), limitedTo("4Mi")},
		"it is new":                {v1.PodStatus{ObservedGeneration: 1, Resources: limitedTo("2Mi")}, limitedTo("1Mi"), limitedTo("1Mi")},
		"it adds the first amount": {v1.PodStatus{ObservedGeneration: 1, Resources: limitedTo("2Mi")}, none, none},
		"an agent before 1.36":     {v1.PodStatus{ObservedGeneration: 1}, none, limitedTo("4Mi")},
	} {
		if got := PodLevelResources(pod, &test.status, test.checkpointed); !plan.SameSize(*got, *test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
