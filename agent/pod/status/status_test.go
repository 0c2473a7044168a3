package status

import (
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

var onNode = Context{Runtime: "containerd", HostIPs: []string{"192.0.2.1"}}

// oneInstance is a pod whose one container, app, is in the given state.
func oneInstance(policy v1.RestartPolicy, state rt.ContainerState, code int32) *plan.State {
	now := time.Date(2030, 1, 1, 0, 0, 0, 5, time.UTC)
	pod := &v1.Pod{Spec: v1.PodSpec{RestartPolicy: policy, Containers: []v1.Container{{Name: "app", Image: "image"}}}}
	run := &cri.Container{ID: "run", SandboxID: "box", Name: "app", State: state, ExitCode: code, StartedAt: now, FinishedAt: now}
	run.Hash = spec.Hash(&pod.Spec.Containers[0])
	s := &plan.State{Now: now, Pod: pod, Admitted: true, Memory: plan.NewMemory(), Runtime: cri.Pod{
		Sandboxes:  []*cri.Sandbox{{ID: "box", Ready: true, IPs: []string{"fd00::2", "10.0.0.2", "10.0.0.3"}, CreatedAt: now}},
		Containers: []*cri.Container{run},
	}}
	s.Local[run.ID] = plan.LocalState{Started: true, Ready: true}
	return s
}

func holds(status v1.PodStatus, kind v1.PodConditionType) bool {
	c := podspec.Condition(status.Conditions, kind)
	return c != nil && c.Status == v1.ConditionTrue
}

func TestARunningPodIsReadyAndItsStatusHoldsStill(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Last = Compute(s, onNode)
	if s.Last.Phase != v1.PodRunning || !holds(s.Last, v1.PodReady) || s.Last.ContainerStatuses[0].ContainerID != "containerd://run" {
		t.Fatalf("status = %+v", s.Last)
	}
	if want := []v1.PodIP{{IP: "10.0.0.2"}, {IP: "fd00::2"}}; !slices.Equal(s.Last.PodIPs, want) {
		t.Errorf("podIPs = %v, want %v", s.Last.PodIPs, want)
	}
	s.Now = s.Now.Add(time.Hour)
	if later := Compute(s, onNode); !equality.Semantic.DeepEqual(later, s.Last) {
		t.Errorf("time alone changed the status to %+v", later)
	}
}

func TestTheStartTimeOfAPodThatWasFoundRunning(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	created := s.Now.Truncate(time.Second)
	s.Now = created.Add(time.Hour)
	for standalone, want := range map[bool]time.Time{false: created, true: s.Now} {
		if got := Compute(s, Context{Standalone: standalone}).StartTime; !got.Time.Equal(want) {
			t.Errorf("standalone %t: startTime = %s, want %s", standalone, got, want)
		}
	}
}

func TestAPodIsPendingWhileAnInitContainerRunsAgain(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_EXITED, 137)
	s.Pod.Spec.InitContainers = []v1.Container{{Name: "init"}}
	s.Runtime.Sandboxes[0].Ready = false
	s.Runtime.Sandboxes = slices.Insert(s.Runtime.Sandboxes, 0, &cri.Sandbox{ID: "new", Attempt: 1, Ready: true})
	s.Runtime.Containers = slices.Insert(s.Runtime.Containers, 0,
		&cri.Container{ID: "again", SandboxID: "new", Name: "init", State: rt.ContainerState_CONTAINER_RUNNING, StartedAt: s.Now})
	if got := Compute(s, onNode).Phase; got != v1.PodPending {
		t.Errorf("with an init container: %s", got)
	}
	s.Pod.Spec.InitContainers[0].RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	if got := Compute(s, onNode).Phase; got != v1.PodRunning {
		t.Errorf("with a sidecar: %s", got)
	}
}

func TestAStaticPodWithOnlyOldLogsIsPending(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Pod.Annotations = map[string]string{"kubernetes.io/config.source": "file"}
	s.Runtime, s.LoggedAttempts = cri.Pod{}, map[string]uint32{"app": 3}
	if got := Compute(s, onNode).Phase; got != v1.PodPending {
		t.Errorf("the phase is %s", got)
	}
}

func TestAReadinessGateHoldsBackOnlyThePod(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "gate"}}
	if status := Compute(s, onNode); holds(status, v1.PodReady) || !holds(status, v1.ContainersReady) {
		t.Errorf("conditions = %v", status.Conditions)
	}
	s.Pod.Status.Conditions = []v1.PodCondition{condition("gate", true, "", "")}
	if !holds(Compute(s, onNode), v1.PodReady) {
		t.Error("not ready with the gate open")
	}
}

func TestAContainerIsNotReadyOnceItIsToBeStoppedUnlessItsPodIsDeleted(t *testing.T) {
	liveness := func(s *plan.State) {
		s.Local["run"] = plan.LocalState{Started: true, Ready: true, FailedProbe: "liveness"}
	}
	deletion := func(s *plan.State) {
		s.Pod.DeletionTimestamp, s.Pod.DeletionGracePeriodSeconds = new(apiTime(s.Now)), new(int64(5))
	}
	for name, c := range map[string]struct {
		causes []func(*plan.State)
		ready  bool
	}{
		"a failed liveness probe":    {causes: []func(*plan.State){liveness}},
		"a new image":                {causes: []func(*plan.State){func(s *plan.State) { s.Pod.Spec.Containers[0].Image = "other" }}},
		"an eviction or a shutdown":  {causes: []func(*plan.State){func(s *plan.State) { s.Eviction = &plan.Eviction{Reason: "Evicted"} }}},
		"a dead sandbox":             {causes: []func(*plan.State){func(s *plan.State) { s.Runtime.Sandboxes[0].Ready = false }}},
		"a deletion":                 {causes: []func(*plan.State){deletion}, ready: true},
		"a deletion after a failure": {causes: []func(*plan.State){liveness, deletion}},
	} {
		s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
		for _, cause := range c.causes {
			cause(s)
			note := s.Local["run"]
			order, ordered := plan.Compute(s).KillOrders["run"]
			if !ordered {
				t.Fatalf("%s does not stop the container", name)
			}
			note.KillOrder = &order
			s.Local["run"] = note
		}
		if status := Compute(s, onNode); holds(status, v1.PodReady) != c.ready || status.ContainerStatuses[0].Ready != c.ready {
			t.Errorf("after %s, ready is not %t: %+v", name, c.ready, status)
		}
	}
}

func TestACrashLoopShowsItsLastExit(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_EXITED, 3)
	s.BackOffs["app"] = 10 * time.Second
	status := Compute(s, onNode)
	c := status.ContainerStatuses[0]
	if status.Phase != v1.PodRunning || c.State.Waiting == nil || c.State.Waiting.Reason != "CrashLoopBackOff" || c.LastTerminationState.Terminated.ExitCode != 3 {
		t.Errorf("phase %s, container %+v", status.Phase, c)
	}
}

func TestAnEvictedPodFailsOnlyOnceItHasStopped(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Eviction = &plan.Eviction{Reason: "Preempting", Disruption: "why"}
	if s.Last = Compute(s, onNode); s.Last.Phase != v1.PodRunning || holds(s.Last, v1.DisruptionTarget) {
		t.Fatalf("while running: %+v", s.Last)
	}
	s.Runtime.Containers[0].State = rt.ContainerState_CONTAINER_EXITED
	if s.Last = Compute(s, onNode); s.Last.Phase != v1.PodFailed || s.Last.Reason != "Preempting" || !holds(s.Last, v1.DisruptionTarget) {
		t.Fatalf("once stopped: %+v", s.Last)
	}
	s.Eviction, s.Runtime = nil, cri.Pod{}
	if after := Compute(s, onNode); !equality.Semantic.DeepEqual(after, s.Last) {
		t.Errorf("after a restart of the agent: %+v", after)
	}
}

func TestAPreemptedPodSucceedsOnlyIfItIsAServiceThatExitsCleanly(t *testing.T) {
	for _, c := range []struct {
		policy v1.RestartPolicy
		code   int32
		want   v1.PodPhase
	}{
		{v1.RestartPolicyAlways, 0, v1.PodSucceeded},
		{v1.RestartPolicyAlways, 137, v1.PodFailed},
		{v1.RestartPolicyOnFailure, 0, v1.PodFailed},
		{v1.RestartPolicyNever, 0, v1.PodFailed},
	} {
		s := oneInstance(c.policy, rt.ContainerState_CONTAINER_EXITED, c.code)
		s.Eviction = &plan.Eviction{Reason: "Preempting", Disruption: "why", Preempted: true}
		if got := Compute(s, onNode); got.Phase != c.want || got.Reason != "Preempting" || !holds(got, v1.DisruptionTarget) {
			t.Errorf("%+v: got %s, %q, %+v", c, got.Phase, got.Reason, got.Conditions)
		}
	}
}

func TestAPodDeletedBeforeItStartsDoesNotSucceed(t *testing.T) {
	s := oneInstance(v1.RestartPolicyNever, rt.ContainerState_CONTAINER_CREATED, 0)
	s.Gone = true
	status := Compute(s, onNode)
	if end := status.ContainerStatuses[0].State.Terminated; status.Phase != v1.PodFailed || end == nil || end.ExitCode != 137 {
		t.Errorf("status = %+v", status)
	}
}

func TestAWaitingContainerNamesTheObstacle(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	s.Runtime = cri.Pod{}
	mount := plan.Action{Kind: plan.Mount}
	s.Failures[mount.Key()] = plan.Failure{Action: mount, Message: "no such Secret"}
	if got := Compute(s, onNode).ContainerStatuses[0].State.Waiting; got.Reason != "ContainerCreating" || got.Message != "Cannot mount its volumes: no such Secret" {
		t.Errorf("waiting = %+v", got)
	}
}

func TestASandboxIsReadyForContainersOnlyWithItsVolumes(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*plan.State)
		want   bool
	}{
		"a new agent finds it running": {func(*plan.State) {}, true},
		"the token has not come":       {func(s *plan.State) { s.Runtime.Containers = nil }, false},
		"the token has come":           {func(s *plan.State) { s.Runtime.Containers, s.Mounted = nil, true }, true},
		"it ran before a reboot":       {func(s *plan.State) { s.Runtime.Containers[0].SandboxID = "old" }, false},
		"a new agent finds it pulling": {func(s *plan.State) {
			s.Runtime.Containers = nil
			s.Last.Conditions = []v1.PodCondition{{Type: v1.PodReadyToStartContainers, Status: v1.ConditionTrue}}
		}, true},
	} {
		s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
		s.Mounted = false
		c.change(s)
		if got := holds(Compute(s, onNode), v1.PodReadyToStartContainers); got != c.want {
			t.Errorf("%s: the condition is %t", name, got)
		}
	}
}

func TestATerminationMessageIsCutToValidText(t *testing.T) {
	s := oneInstance(v1.RestartPolicyNever, rt.ContainerState_CONTAINER_EXITED, 0)
	s.Runtime.Containers[0].Message = "\xff" + strings.Repeat("é", maxPodMessageBytes)
	if got := Compute(s, onNode).ContainerStatuses[0].State.Terminated.Message; !utf8.ValidString(got) || len(got) > maxPodMessageBytes {
		t.Errorf("%d bytes, valid: %t", len(got), utf8.ValidString(got))
	}
}

func TestAForcedRestartIsNeverReportedAsAFinalExit(t *testing.T) {
	s := oneInstance(v1.RestartPolicyOnFailure, rt.ContainerState_CONTAINER_EXITED, 0)
	s.Local["run"] = plan.LocalState{KillOrder: &plan.KillOrder{ForceRestart: true}}
	for _, when := range []string{"at first", "after a restart of the agent"} {
		s.Last = Compute(s, onNode)
		if c := s.Last.ContainerStatuses[0]; s.Last.Phase != v1.PodRunning || c.State.Waiting == nil || c.LastTerminationState.Terminated == nil {
			t.Errorf("%s: phase %s, container %+v", when, s.Last.Phase, c)
		}
		s.Memory = plan.NewMemory()
	}
}

func TestAnInheritedLimitIsShownAndIsNotTakenForTheContainersOwn(t *testing.T) {
	s := oneInstance(v1.RestartPolicyAlways, rt.ContainerState_CONTAINER_RUNNING, 0)
	own := &s.Pod.Spec.Containers[0].Resources
	own.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Gi")}
	s.Pod.Spec.Resources = &v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceCPU: resource.MustParse("2")}}
	status := Compute(s, onNode)
	if shown := status.ContainerStatuses[0].Resources; shown.Limits.Cpu().String() != "2" || !plan.SameSize(*own, *OwnResources(s.Pod, &status, "app")) {
		t.Errorf("shown %v, read back as %v", shown, OwnResources(s.Pod, &status, "app"))
	}
}

func TestAContainersOwnPolicyDecidesThePhase(t *testing.T) {
	for _, test := range []struct {
		pod   v1.RestartPolicy
		own   v1.ContainerRestartPolicy
		init  bool
		phase v1.PodPhase
		ended bool
	}{
		{v1.RestartPolicyAlways, v1.ContainerRestartPolicyNever, false, v1.PodFailed, true},
		{v1.RestartPolicyAlways, v1.ContainerRestartPolicyNever, true, v1.PodFailed, true},
		// The API server could take a terminated state of these for final.
		{v1.RestartPolicyNever, v1.ContainerRestartPolicyOnFailure, false, v1.PodRunning, false},
		{v1.RestartPolicyNever, v1.ContainerRestartPolicyOnFailure, true, v1.PodPending, false},
	} {
		s := oneInstance(test.pod, rt.ContainerState_CONTAINER_EXITED, 1)
		s.Pod.Spec.Containers[0].RestartPolicy = &test.own
		if test.init {
			s.Pod.Spec.InitContainers, s.Pod.Spec.Containers = s.Pod.Spec.Containers, []v1.Container{{Name: "next"}}
		}
		status := Compute(s, onNode)
		if c := plan.ContainerStatus(&status, "app"); status.Phase != test.phase || (c.State.Terminated != nil) != test.ended {
			t.Errorf("%+v: phase %s, container %+v", test, status.Phase, c)
		}
	}
}
