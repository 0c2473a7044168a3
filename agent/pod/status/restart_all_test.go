package status

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
)

func TestARestartOfAllShowsInTheConditionAndInEachContainer(t *testing.T) {
	s := oneInstance(v1.RestartPolicyNever, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Pod.Spec.InitContainers = []v1.Container{{Name: "init"}}
	s.Pod.Spec.Containers = append(s.Pod.Spec.Containers, v1.Container{Name: "source", RestartPolicyRules: []v1.ContainerRestartRule{{
		Action:    v1.ContainerRestartRuleActionRestartAllContainers,
		ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{42}},
	}}})
	s.Runtime.Containers = append(s.Runtime.Containers,
		&cri.Container{ID: "i", Name: "init", SandboxID: "box", State: rt.ContainerState_CONTAINER_EXITED, Reason: "Completed"},
		&cri.Container{ID: "s", Name: "source", SandboxID: "box", State: rt.ContainerState_CONTAINER_EXITED, Reason: "Error", ExitCode: 42})
	check := func(restarting bool, waiting string, lastReasons map[string]string) {
		t.Helper()
		s.Last = Compute(s, onNode)
		if holds(s.Last, v1.AllContainersRestarting) != restarting || !holds(s.Last, v1.PodInitialized) || s.Last.Phase != v1.PodRunning || plan.ContainerStatus(&s.Last, "app").Ready {
			t.Fatalf("status = %+v", s.Last)
		}
		for name, reason := range lastReasons {
			c := plan.ContainerStatus(&s.Last, name)
			if c.Ready || c.State.Waiting == nil || c.State.Waiting.Reason != waiting || c.LastTerminationState.Terminated.Reason != reason {
				t.Errorf("%s is %+v, want %s after %s", name, c, waiting, reason)
			}
		}
	}
	check(true, plan.RestartingAllReason, map[string]string{"init": plan.RestartingAllReason, "source": "Error"})
	s.Runtime.Containers = nil
	check(false, "PodInitializing", map[string]string{"init": plan.RestartingAllReason, "app": plan.RestartingAllReason, "source": "Error"})
}

func TestAStaticPodSaysThatItsInitContainerHasLeftTheRuntime(t *testing.T) {
	for source, want := range map[string]bool{"file": true, "api": false} {
		s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
		s.Pod.Annotations = map[string]string{"kubernetes.io/config.source": source}
		s.Pod.Spec.InitContainers = []v1.Container{{Name: "init"}}
		s.Last.InitContainerStatuses = []v1.ContainerStatus{{Name: "init", ContainerID: "containerd://gone", State: v1.ContainerState{
			Terminated: &v1.ContainerStateTerminated{Reason: "Completed", ContainerID: "containerd://gone"},
		}}}
		if end := Compute(s, onNode).InitContainerStatuses[0].State.Terminated; end == nil || strings.HasPrefix(end.Message, initGone) != want {
			t.Errorf("from %s: %+v", source, end)
		}
	}
}

func TestAnInitContainerWithNoRecordHasCompletedIfALaterOneRuns(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Pod.Spec.InitContainers = []v1.Container{{Name: "init"}}
	if c := Compute(s, onNode).InitContainerStatuses[0]; c.State.Terminated == nil || c.State.Terminated.Reason != "Completed" || !c.Ready {
		t.Errorf("the init container is %+v", c)
	}
}
