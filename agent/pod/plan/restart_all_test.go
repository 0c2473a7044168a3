package plan

import (
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/cri"
	"keelson/internal/podspec"
)

const removes = "remove a dead run of container "

// restartsAll adds a rule to restart all containers after an exit code.
func (s *State) restartsAll(name string, code int32) {
	c, role := podspec.Container(s.Pod, name)
	policy := never
	if role == podspec.Sidecar {
		policy = always
	}
	s.own(name, policy, in, code)
	c.RestartPolicyRules[len(c.RestartPolicyRules)-1].Action = v1.ContainerRestartRuleActionRestartAllContainers
}

// remove takes a container's instances from the runtime, and leaves a status from when the newest still ran.
func (s *State) remove(names ...string) {
	for _, name := range names {
		instance := s.Latest(name)
		s.Last.ContainerStatuses = append(s.Last.ContainerStatuses, v1.ContainerStatus{
			Name: name, ContainerID: "fake://" + instance.ID, RestartCount: instance.RestartCount,
			State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: metav1.NewTime(instance.StartedAt)}},
		})
		s.Runtime.Containers = slices.DeleteFunc(s.Runtime.Containers, func(c *cri.Container) bool { return c.Name == name })
	}
}

// rerun starts the instance that follows one that was removed.
func (s *State) rerun(t *testing.T, name string) {
	t.Helper()
	expect(t, s, "start container "+name)
	if action := s.settle().Actions[0]; action.Attempt != 1 {
		t.Fatalf("%s starts as attempt %d, want 1", name, action.Attempt)
	}
	s.run(name)
}

func TestARestartOfAllStopsSidecarsLastRemovesItsTriggerLastAndStartsInOrder(t *testing.T) {
	s := scene(never, "init", "side", "source", "done", "app")
	s.restartsAll("source", 42)
	s.Pod.Spec.Containers[2].Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{}}
	s.exit("init", 0)
	s.run("side")
	s.exit("done", 0)
	app := s.run("app")
	s.exit("source", 42)
	expect(t, s, "stop container app", removes+"init", removes+"done")
	if order := s.Local[app.ID].KillOrder; order.Grace != 0 {
		t.Errorf("the order is %+v, want no grace period", order)
	}
	s.remove("init", "done")
	s.exit("app", 137)
	expect(t, s, "stop container side", removes+"app")
	s.exit("side", 137)
	s.remove("app", "side")
	expect(t, s, removes+"source")
	if !s.RestartingAll() || !s.settle().Actions[0].KeepLog {
		t.Error("the restart is over too soon, or loses the trigger's log")
	}

	s.remove("source")
	s.rerun(t, "init")
	s.exit("init", 0)
	for _, name := range []string{"side", "source", "done", "app"} {
		s.rerun(t, name)
	}
	s.exit("done", 0)
	expect(t, s)
}

func TestTheFirstMatchingRuleDecides(t *testing.T) {
	s := scene(never, "source", "app")
	s.own("source", never, in, 42)
	s.restartsAll("source", 42)
	s.run("app")
	s.exit("source", 42)
	expect(t, s, "start container source")
}

func TestASidecarRestartsAllOnlyIfItExitsBeforeThePodHasRunItsCourse(t *testing.T) {
	for _, order := range [][]string{{"side", "app"}, {"app", "side"}} {
		s := scene(never, "side", "app")
		s.restartsAll("side", 143)
		for _, name := range order {
			s.Now = s.Now.Add(time.Millisecond)
			s.exit(name, map[string]int32{"side": 143}[name])
		}
		if order[0] == "side" {
			expect(t, s, removes+"app")
			s.Terminating = true
		}
		expectEnd(t, s, v1.PodSucceeded)
	}
}

func TestARepeatedRestartOfAllWaitsForTenSecondsSinceItsTriggerBegan(t *testing.T) {
	s := scene(never, "source")
	s.restartsAll("source", 42)
	s.BackOffs["source"] = time.Minute
	trigger := s.exit("source", 42)
	trigger.CreatedAt = s.Now.Add(-3 * time.Second)
	expect(t, s, removes+"source")
	trigger.RestartCount = 1
	expect(t, s)
	if s.Now = s.settle().WakeAt; !s.Now.Equal(trigger.CreatedAt.Add(initialBackOff)) {
		t.Fatalf("it wakes %s after the exit, want 7s", s.Now.Sub(trigger.FinishedAt))
	}
	expect(t, s, removes+"source")
}

func TestAPodThatIsDeletedBeforeItRunsAgainFails(t *testing.T) {
	s := scene(never, "side", "app")
	s.restartsAll("side", 42)
	s.exit("side", 42)
	s.exit("app", 0)
	s.remove("side", "app")
	s.LastStatus("app").State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}
	s.Gone = true
	expectEnd(t, s, v1.PodFailed)
}

func TestRestartCountsGoOnFromStocksStatusOrFromTheLogs(t *testing.T) {
	s := scene(never, "app")
	s.restartsAll("app", 42)
	s.Last.ContainerStatuses = []v1.ContainerStatus{{Name: "app", RestartCount: 3}}
	if got := s.NextAttempt("app"); got != 3 {
		t.Errorf("after stock's removal the attempt is %d, want 3", got)
	}
	s.LoggedAttempts = map[string]uint32{"app": 5}
	if got := s.NextAttempt("app"); got != 5 {
		t.Errorf("with newer logs the attempt is %d, want 5", got)
	}
}

func TestTheLossOfACompletedInitContainerRestartsNothing(t *testing.T) {
	s := scene(never, "init", "app")
	s.restartsAll("app", 42)
	s.exit("init", 0)
	s.run("app")
	s.remove("init")
	s.LastStatus("init").State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}
	if expect(t, s); s.ShouldRestart(s.Latest("init"), podspec.Init) {
		t.Error("the init container is to run again")
	}
}
