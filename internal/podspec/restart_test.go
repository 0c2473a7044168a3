package podspec

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestEachRoleHasItsRestartPolicy(t *testing.T) {
	const always, onFailure, never = v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever
	pod := &v1.Pod{Spec: v1.PodSpec{
		InitContainers:      []v1.Container{{Name: "init"}, {Name: "sidecar", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}},
		Containers:          []v1.Container{{Name: "app"}},
		EphemeralContainers: []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}},
	}}
	for policy, containers := range map[v1.RestartPolicy]map[string]v1.RestartPolicy{
		always:    {"init": onFailure, "sidecar": always, "app": always, "debug": never},
		onFailure: {"init": onFailure, "sidecar": always, "app": onFailure, "debug": never},
		never:     {"init": never, "sidecar": always, "app": never, "debug": never},
	} {
		pod.Spec.RestartPolicy = policy
		for name, want := range containers {
			if got := RestartPolicy(pod, name); got != want {
				t.Errorf("in a pod with %s, %s has %s, want %s", policy, name, got, want)
			}
		}
	}
}
