package plan

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

func TestAnInterruptedStartCountsIfItMayHaveBegunAndMustNotRepeat(t *testing.T) {
	const early, late = "failed to create containerd task: failed to create shim task: context canceled", `failed to start containerd task "c": context canceled`
	for _, c := range []struct {
		policy  v1.RestartPolicy
		message string
		counts  bool
	}{
		{v1.RestartPolicyNever, early, false},
		{v1.RestartPolicyNever, late, true},
		{v1.RestartPolicyNever, `failed to update container "c" state: failed to checkpoint status`, true},
		{v1.RestartPolicyNever, "the words of another runtime", true},
		{v1.RestartPolicyOnFailure, late, false},
		{v1.RestartPolicyAlways, late, false},
	} {
		s := State{Pod: &v1.Pod{Spec: v1.PodSpec{RestartPolicy: c.policy}}}
		s.Runtime.Containers = []*cri.Container{{ID: "c", Name: "app", State: rt.ContainerState_CONTAINER_EXITED, Reason: "StartError", Message: c.message}}
		if counts := s.Latest("app") != nil; counts != c.counts {
			t.Errorf("under %s, %q counts as a run: %t", c.policy, c.message, counts)
		}
	}
}
