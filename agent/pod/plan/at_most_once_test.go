package plan

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestACreatedContainerThatMayHaveRunFailsIfItMustNotRepeat(t *testing.T) {
	for _, c := range []struct {
		policy v1.RestartPolicy
		names  []string
		fails  bool
	}{
		{v1.RestartPolicyNever, []string{"app"}, true},
		{v1.RestartPolicyNever, []string{"init", "app"}, true},
		{v1.RestartPolicyNever, []string{"side", "app"}, false},
		{v1.RestartPolicyOnFailure, []string{"app"}, false},
	} {
		s := scene(c.policy, c.names...)
		run := s.run(c.names[0])
		run.State = rt.ContainerState_CONTAINER_CREATED
		s.edit(run.ID, func(n *LocalState) { n.StartSeen, n.Unstartable = s.Now, c.fails })
		if !c.fails {
			expect(t, s, "start container "+run.Name)
			continue
		}
		expect(t, s)
		if s.Now = Compute(s).WakeAt; s.Termination() == nil || s.Termination().Phase != v1.PodFailed || s.Latest(run.Name).Reason != LostReason {
			t.Errorf("%v: the pod's end is %+v", c.names, s.Termination())
		}
	}
}

func TestAnInstanceThatAppearsAfterItWasReportedLostIsStopped(t *testing.T) {
	s := scene(v1.RestartPolicyNever, "app", "other")
	s.run("other")
	id := "x://" + s.run("app").ID
	s.Last.ContainerStatuses = []v1.ContainerStatus{{Name: "app", ContainerID: id, State: v1.ContainerState{
		Terminated: &v1.ContainerStateTerminated{ContainerID: id, Reason: LostReason, ExitCode: LostExitCode},
	}}}
	expect(t, s, "stop container app")
}

func TestABackOffIsRecoveredFromTheLastTwoInstances(t *testing.T) {
	const second = time.Second
	for _, c := range []struct {
		restarts            int32
		lasted, pause, want time.Duration
	}{
		{1, second, 0, 10 * second},
		{3, second, 21 * second, 40 * second},
		{20, second, 301 * second, 300 * second},
		{20, second, second, 10 * second},       // the back-off had been forgotten
		{2, second, time.Hour, 20 * second},     // the node was down
		{20, time.Hour, time.Hour, 10 * second}, // so it was, after a long run
	} {
		s := scene(v1.RestartPolicyAlways, "app")
		before := s.exit("app", 1)
		run := s.run("app")
		before.RestartCount, run.RestartCount = c.restarts-1, c.restarts
		before.StartedAt, run.CreatedAt = before.FinishedAt.Add(-c.lasted), before.FinishedAt.Add(c.pause)
		if got := s.RecoverBackOff("app"); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestARestartRequestSkipsNewerInstancesAndThoseThatRunAtMostOnce(t *testing.T) {
	for policy, want := range map[v1.RestartPolicy][]string{
		v1.RestartPolicyAlways: {"stop container side", "stop container app"},
		v1.RestartPolicyNever:  {"stop container side"},
	} {
		s := scene(policy, "side", "app", "newer")
		for _, name := range []string{"side", "app", "newer"} {
			s.run(name)
			s.RestartRequests[name] = RestartRequest{Before: s.Now, Cause: "its volume was removed"}
		}
		s.Latest("newer").StartedAt = s.Now.Add(time.Second)
		expect(t, s, want...)
	}
}
