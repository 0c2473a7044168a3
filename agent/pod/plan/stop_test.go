package plan

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestARestartRequestRestartsACleanExitUnderOnFailure(t *testing.T) {
	s := scene(v1.RestartPolicyOnFailure, "app")
	s.run("app")
	s.RestartRequests["app"] = RestartRequest{Before: s.Now, Cause: "its volume was removed"}
	expect(t, s, "stop container app")
	s.exit("app", 0)
	expect(t, s, "start container app")
}

func TestARestartRequestKillsAnInitContainerUnlessItRunsAtMostOnce(t *testing.T) {
	for _, policy := range []v1.RestartPolicy{v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever} {
		s := scene(policy, "init", "app")
		s.run("init")
		s.RestartRequests["init"] = RestartRequest{Before: s.Now, Cause: "its volume was removed"}
		if policy == v1.RestartPolicyNever {
			expect(t, s)
			continue
		}
		expect(t, s, "stop container init")
		if !s.settle().Actions[0].Kill {
			t.Errorf("under %s it gets SIGTERM, and may exit as if it had succeeded", policy)
		}
		s.exit("init", 137)
		expect(t, s, "start container init")
	}
}
