package podspec

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func TestEmptyResourcesAtPodLevelDoNotDecideTheClass(t *testing.T) {
	own := v1.ResourceRequirements{Requests: v1.ResourceList{v1.ResourceCPU: resource.MustParse("1")}}
	pod := &v1.Pod{Spec: v1.PodSpec{Resources: &v1.ResourceRequirements{}, Containers: []v1.Container{{Resources: own}}}}
	if got := QOS(pod); got != v1.PodQOSBurstable {
		t.Errorf("the class is %s", got)
	}
}

func TestALimitOfZeroIsInheritedLikeAMissingOne(t *testing.T) {
	limits := func(cpu, memory string) *v1.ResourceRequirements {
		return &v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}}
	}
	own := limits("0", "1Gi")
	if got := WithInherited(limits("2", "2Gi"), own).Limits; got.Cpu().String() != "2" || got.Memory().String() != "1Gi" || !own.Limits.Cpu().IsZero() {
		t.Errorf("got %v, and its own are now %v", got, own.Limits)
	}
}
