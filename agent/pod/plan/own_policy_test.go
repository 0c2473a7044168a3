package plan

import (
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

const (
	always, onFailure, never = v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever
	in, notIn                = v1.ContainerRestartRuleOnExitCodesOpIn, v1.ContainerRestartRuleOnExitCodesOpNotIn
)

// own gives a container a restart policy and, with an operator, a rule to restart it.
func (s *State) own(name string, policy v1.RestartPolicy, operator v1.ContainerRestartRuleOnExitCodesOperator, codes ...int32) {
	c, _ := podspec.Container(s.Pod, name)
	c.RestartPolicy = new(v1.ContainerRestartPolicy(policy))
	if operator != "" {
		c.RestartPolicyRules = append(c.RestartPolicyRules, v1.ContainerRestartRule{
			Action: v1.ContainerRestartRuleActionRestart, ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: operator, Values: codes},
		})
	}
}

func expectEnd(t *testing.T, s *State, phase v1.PodPhase) {
	t.Helper()
	if end := s.Termination(); end == nil || end.Phase != phase {
		t.Fatalf("the pod's end is %+v, want %s", end, phase)
	}
}

func TestAContainersOwnPolicyAndRulesDecideWhatFollowsItsExit(t *testing.T) {
	for _, test := range []struct {
		pod, own     v1.RestartPolicy
		operator     v1.ContainerRestartRuleOnExitCodesOperator
		listed, code int32
		name, starts string
		phase        v1.PodPhase
	}{
		{never, always, "", 0, 0, "app", "app", ""},
		{never, onFailure, "", 0, 1, "app", "app", ""},
		{always, onFailure, "", 0, 0, "app", "", v1.PodSucceeded},
		{always, never, "", 0, 1, "app", "", v1.PodFailed},
		{never, never, in, 42, 42, "app", "app", ""},
		{always, never, in, 42, 1, "app", "", v1.PodFailed},
		{never, never, notIn, 42, 0, "app", "app", ""},
		{never, never, notIn, 42, 42, "app", "", v1.PodFailed},
		{never, onFailure, in, 42, 1, "app", "app", ""},
		{never, onFailure, "", 0, 1, "init", "init", ""},
		{always, never, "", 0, 1, "init", "", v1.PodFailed},
		{never, never, in, 42, 42, "init", "init", ""},
		{never, never, in, 0, 0, "init", "app", ""},
	} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			s := scene(test.pod, "init", "app")
			s.own(test.name, test.own, test.operator, test.listed)
			if test.name == "app" {
				s.exit("init", 0)
			}
			if s.exit(test.name, test.code); test.phase != "" {
				expectEnd(t, s, test.phase)
			} else {
				expect(t, s, "start container "+test.starts)
			}
		})
	}
}

func TestARestartByARuleBacksOff(t *testing.T) {
	s := scene(never, "app")
	s.own("app", never, in, 42)
	s.exit("app", 42)
	s.BackOffs["app"] = initialBackOff
	expect(t, s)
	s.Now = s.Now.Add(initialBackOff)
	expect(t, s, "start container app")
}

func TestAProbeKillsByTheOwnPolicyAndTheRulesJudgeTheExit(t *testing.T) {
	for _, test := range []struct {
		pod, own         v1.RestartPolicy
		code             int32
		forced, restarts bool
	}{{never, onFailure, 0, true, true}, {always, never, 0, false, false}, {always, never, 137, false, true}} {
		s := scene(test.pod, "app")
		s.own("app", test.own, in, 137)
		run := s.run("app")
		s.edit(run.ID, func(l *LocalState) { l.FailedProbe = "liveness" })
		expect(t, s, "stop container app")
		if order := s.Local[run.ID].KillOrder; order.ForceRestart != test.forced || s.ShouldRestart(s.exit("app", test.code), podspec.App) != test.restarts {
			t.Errorf("%+v: the order is %+v", test, order)
		}
	}
}

func TestOnlyARuleForAnUnknownExitAllowsASecondRunInDoubt(t *testing.T) {
	for code, want := range map[int32]bool{42: true, LostExitCode: false} {
		s := scene(always, "app")
		if s.own("app", never, in, code); s.RunsAtMostOnce("app") != want {
			t.Errorf("with a rule for %d, at most once is not %t", code, want)
		}
	}
}

func TestANewSandboxRepeatsInitContainersButNoAppThatNeverRestarts(t *testing.T) {
	for _, initCode := range []int32{0, 1} {
		s := scene(always, "init", "once", "app")
		s.own("init", never, "")
		s.own("once", never, "")
		s.exit("init", 0)
		s.run("once")
		s.run("app")
		s.Runtime.Sandboxes[0].Ready = false
		expect(t, s, "stop container once", "stop container app")
		s.exit("once", 0)
		s.exit("app", 0)
		for _, instance := range s.Runtime.Containers {
			instance.SandboxID = "old"
		}
		s.Runtime.Sandboxes[0].Ready, s.Now = true, s.Now.Add(time.Second)
		expect(t, s, "start container init")
		if s.exit("init", initCode); initCode == 0 {
			expect(t, s, "start container app")
		} else {
			expectEnd(t, s, v1.PodFailed)
		}
	}
}

func TestAPodThatNeverRestartsFailsWithItsSandboxWhateverItsContainersPolicy(t *testing.T) {
	s := scene(never, "app")
	s.own("app", always, "")
	s.exit("app", 0)
	s.Runtime.Sandboxes[0].Ready = false
	expectEnd(t, s, v1.PodFailed)
	s.Gone = true
	expectEnd(t, s, v1.PodSucceeded)
}
