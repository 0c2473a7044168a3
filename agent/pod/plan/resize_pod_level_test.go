package plan

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func TestALimitAtPodLevelShrinksAfterTheContainersThatInheritIt(t *testing.T) {
	limit := func(memory string) *v1.ResourceRequirements {
		return &v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceMemory: resource.MustParse(memory)}}
	}
	s := scene(v1.RestartPolicyAlways, "init", "app")
	s.Pod.Spec.Resources = limit("2Gi")
	id := s.run("init").ID
	s.edit(id, func(l *LocalState) { l.Resources = limit("2Gi") })
	s.Pod = s.Pod.DeepCopy()
	s.Pod.Spec.Resources = limit("1Gi")
	expect(t, s, "resize container init")
	s.edit(id, func(l *LocalState) { l.Resources = limit("1Gi") })
	expect(t, s, "set up its cgroup")

	// A restarted agent first takes the cgroup over as it is, so that it checks the usage before it lowers the limit.
	s.Cgroup, s.AdoptedPodLevel = nil, limit("2Gi")
	if got := PodLevel(s.CgroupTarget()); !SameSize(got, *limit("2Gi")) || !s.Resizing() {
		t.Errorf("the cgroup is set to %v", got)
	}
}
