package allocation

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/admission"
	"keelson/agent/pod/plan"
)

func TestTheIndexesFollowTheEntries(t *testing.T) {
	const cpus = 8
	sized := func(uid types.UID, cpu int64) *v1.Pod {
		return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{Containers: []v1.Container{{
			Name: "app", Resources: v1.ResourceRequirements{Requests: v1.ResourceList{v1.ResourceCPU: *resource.NewQuantity(cpu, resource.DecimalSI)}},
		}}}}
	}
	node := &v1.Node{Status: v1.NodeStatus{Allocatable: v1.ResourceList{v1.ResourceCPU: resource.MustParse(fmt.Sprint(cpus)), v1.ResourcePods: resource.MustParse("10")}}}
	// A pod that wants the whole node is told how much of it is used.
	used := func(pods *admission.AdmittedPods) string {
		_, message := admission.Resize(sized("whole", cpus), pods, node)
		return message
	}
	config := Config{
		Node:         func() *v1.Node { return node },
		Checkpointed: func(types.UID, string) (_, _ *v1.ResourceRequirements) { return nil, nil },
		RejectAll:    func() *plan.Eviction { return nil },
	}
	a, random := New(config), rand.New(rand.NewPCG(1, 1))
	for step := range 3000 {
		uid := types.UID(fmt.Sprint(random.IntN(6)))
		pod := sized(uid, 1+random.Int64N(4))
		switch act := random.IntN(12); {
		case a.pods[uid] == nil:
			a.Add(pod, act == 0, func() {})
		case act == 0:
			a.MarkTerminating(uid)
		case act == 1:
			a.Evict(uid, &plan.Eviction{})
		case act == 2:
			a.Release(uid)
		case act < 5:
			a.Remove(uid)
		case act < 8:
			a.Update(pod)
		default:
			a.Admit(uid, node, true)
		}
		afresh := New(config)
		for _, e := range a.pods {
			afresh.reindex(e)
		}
		if used(&a.allocated) != used(&afresh.allocated) || used(&a.active) != used(&afresh.active) || !maps.Equal(a.pending, afresh.pending) {
			t.Fatalf("step %d: got %q, %q and %v; want %q, %q and %v", step,
				used(&a.allocated), used(&a.active), a.pending, used(&afresh.allocated), used(&afresh.active), afresh.pending)
		}
	}
}
