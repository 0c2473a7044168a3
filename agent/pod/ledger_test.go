package pod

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

func TestTheLedgersTotalsFollowItsAccounts(t *testing.T) {
	const cpus = 8
	sized := func(uid types.UID, cpu int64) *v1.Pod {
		return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{Containers: []v1.Container{{
			Name: "app", Resources: v1.ResourceRequirements{Requests: v1.ResourceList{v1.ResourceCPU: *resource.NewQuantity(cpu, resource.DecimalSI)}},
		}}}}
	}
	node := &v1.Node{Status: v1.NodeStatus{Allocatable: v1.ResourceList{v1.ResourceCPU: resource.MustParse(fmt.Sprint(cpus)), v1.ResourcePods: resource.MustParse("10")}}}
	// A pod that wants the whole node is told how much of it is used.
	used := func(tenants *admission.Tenants) string {
		_, message := admission.Resize(sized("whole", cpus), tenants, node)
		return message
	}
	l, random := newLedger(&Settings{}, func() *v1.Node { return node }), rand.New(rand.NewPCG(1, 1))
	for step := range 3000 {
		uid := types.UID(fmt.Sprint(random.IntN(6)))
		pod := sized(uid, 1+random.Int64N(4))
		switch act := random.IntN(12); {
		case l.accounts[uid] == nil:
			l.open(pod, act == 0, func() {})
		case act == 0:
			l.leave(uid)
		case act == 1:
			l.evict(uid, &plan.Eviction{})
		case act == 2:
			l.release(uid)
		case act < 5:
			l.close(uid)
		case act < 8:
			l.update(pod)
		default:
			l.admit(uid, node, true)
		}
		afresh := newLedger(nil, nil)
		for _, a := range l.accounts {
			afresh.file(a)
		}
		if used(&l.holders) != used(&afresh.holders) || used(&l.stayers) != used(&afresh.stayers) || !maps.Equal(l.askers, afresh.askers) {
			t.Fatalf("step %d: got %q, %q and %v; want %q, %q and %v", step,
				used(&l.holders), used(&l.stayers), l.askers, used(&afresh.holders), used(&afresh.stayers), afresh.askers)
		}
	}
}
