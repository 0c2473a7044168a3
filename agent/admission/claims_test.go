package admission

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestResourcesThatComeFromAClaimTakeNothingFromTheNode(t *testing.T) {
	const class = "deviceclass.resource.kubernetes.io/gpu"
	all := pods(t, holds("example.com/gpu: 4, "+class+": 1, cpu: 2"), holds("example.com/gpu: 1"), holds("cpu: 1"))
	claimed := all[0]
	if result := Check(claimed, admittedPods(nil), testNode(t), Policy{}); result.Reason != "OutOf"+class {
		t.Errorf("with no claim: %+v", result)
	}
	claimed.Status.ExtendedResourceClaimStatus = &v1.PodExtendedResourceClaimStatus{RequestMappings: []v1.ContainerExtendedResourceRequest{
		{ResourceName: "example.com/gpu"}, {ResourceName: class}, {ResourceName: "cpu"}, {ContainerName: "absent", ResourceName: class},
	}}
	for i, want := range []string{"", "", "OutOfcpu"} {
		if result := Check(all[i], admittedPods(all[:1]), testNode(t), Policy{}); result.Reason != want {
			t.Errorf("pod %d: %+v, want the reason %q", i, result, want)
		}
	}
	if len(claimed.Spec.Containers[0].Resources.Requests) != 3 {
		t.Error("the check has changed the pod")
	}
}
