package allocation

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/gates"
)

func amounts(cpu, memory string) v1.ResourceList {
	return v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
}

func atPodLevel(uid types.UID, cpu, memory string) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{Resources: &v1.ResourceRequirements{Requests: amounts(cpu, memory)}}}
}

// running returns the allocator of a node with 4 CPUs and 4 bytes.
func running(given map[string]bool, pods ...*v1.Pod) *Allocator {
	a := New(Config{
		Gates:        gates.Set{Given: given},
		Node:         func() *v1.Node { return &v1.Node{Status: v1.NodeStatus{Allocatable: amounts("4", "4")}} },
		Checkpointed: func(types.UID, string) (_, _ *v1.ResourceRequirements) { return nil, nil },
	})
	for _, pod := range pods {
		a.Add(pod, true, func() {})
	}
	return a
}

func TestAResizeThatTradesResourcesMakesRoomForAnEarlierOne(t *testing.T) {
	a := running(nil, atPodLevel("a", "1", "1"), atPodLevel("b", "1", "3"))
	a.Update(atPodLevel("a", "1", "2"))
	if got := a.Get("a"); got.Resize.Reason != v1.PodReasonDeferred || got.Pod.Spec.Resources.Requests.Memory().Value() != 1 {
		t.Fatalf("at first: %+v", got)
	}
	a.Update(atPodLevel("b", "2", "2"))
	if got := a.Get("a"); got.Resize.Reason != "" || got.Resize.GrantedAfter != podResized || got.Pod != got.Resize.Desired {
		t.Errorf("after the other's resize: %+v", got)
	}
}

func TestAResizeAtPodLevelIsInfeasibleWithItsGateOff(t *testing.T) {
	a := running(map[string]bool{"InPlacePodLevelResourcesVerticalScaling": false}, atPodLevel("a", "1", "1"))
	a.Update(atPodLevel("a", "2", "1"))
	if got := a.Get("a"); got.Resize.Reason != v1.PodReasonInfeasible || got.Pod.Spec.Resources.Requests.Cpu().Value() != 1 {
		t.Errorf("got %+v", got)
	}
}
