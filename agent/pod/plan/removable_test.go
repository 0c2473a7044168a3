package plan

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

func TestAnInitInstanceStaysWhileNothingElseShowsThatItRanInTheSandbox(t *testing.T) {
	made := time.Unix(100, 1e8)
	for _, c := range []struct {
		after              time.Duration
		appRuns, removable bool
	}{{time.Second / 2, false, false}, {time.Second / 2, true, true}, {time.Second, false, true}} {
		s := State{
			Pod: &v1.Pod{Spec: v1.PodSpec{HostNetwork: true, InitContainers: []v1.Container{{Name: "init"}}, Containers: []v1.Container{{Name: "app"}}}},
			Last: v1.PodStatus{InitContainerStatuses: []v1.ContainerStatus{{
				Name: "init", ContainerID: "cri://i", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: "cri://i"}},
			}}},
			Runtime: cri.Pod{
				Sandboxes:  []*cri.Sandbox{{ID: "s", Ready: true, CreatedAt: made}},
				Containers: []*cri.Container{{ID: "i", Name: "init", SandboxID: "s", State: rt.ContainerState_CONTAINER_EXITED, StartedAt: made.Add(c.after)}},
			},
		}
		if c.appRuns {
			s.Runtime.Containers = append(s.Runtime.Containers, &cri.Container{ID: "a", Name: "app", SandboxID: "s", State: rt.ContainerState_CONTAINER_RUNNING})
		}
		if got := len(s.Removable(&s.Last)) == 1; got != c.removable {
			t.Errorf("%+v: removable is %t", c, got)
		}
	}
}
