package cluster

import (
	"slices"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// startRestartable starts a pod whose sidecar restarts all containers on the cue "fail". Its init container, which
// comes after the sidecar, waits for the cue "go", and its app ignores SIGTERM.
func (b sharedDir) startRestartable(name string) *v1.Pod {
	side := withPolicy(labtest.Shell("side", "trap 'exit 0' TERM; "+onCue("fail")+"rm /board/fail /board/go; echo failing; exit 42"), v1.ContainerRestartPolicyAlways, 42)
	side.RestartPolicyRules[0].Action = v1.ContainerRestartRuleActionRestartAllContainers
	pod := b.pod(name, labtest.Shell("app", note("app")+"sleep 3600; true"))
	pod.Spec.InitContainers = withSharedDir(side, labtest.Shell("init", note("init")+onCue("go")))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	b.cue("go")
	pod = b.f.Start(pod)
	b.awaitNotes("app")
	return pod
}

func restartingAll(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.AllContainersRestarting && c.Status == v1.ConditionTrue
	})
}

func initRunsAgain(pod *v1.Pod) bool {
	status := labtest.StatusOf(pod, "init")
	return status.RestartCount == 1 && status.State.Running != nil
}

func TestRestartOfAllContainersGoesOnUnderTheNextAgent(t *testing.T) {
	for _, c := range []struct {
		name        string
		first, next lab.Kind
		when        func(*v1.Pod) bool
	}{
		{"killed while stopping", lab.Keelson, lab.Keelson, restartingAll},
		{"killed while starting", lab.Keelson, lab.Keelson, initRunsAgain},
		{"to stock while stopping", lab.Keelson, lab.Stock, restartingAll},
		{"to stock while starting", lab.Keelson, lab.Stock, initRunsAgain},
		{"from stock while stopping", lab.Stock, lab.Keelson, restartingAll},
		{"from stock while starting", lab.Stock, lab.Keelson, initRunsAgain},
	} {
		t.Run(c.name, func(t *testing.T) {
			f := serial(t)
			f.since(36)
			become := func(kind lab.Kind) {
				f.StopAgent(node2, syscall.SIGKILL)
				f.Must(node2.Start(f.Ctx, lab.Agent{Kind: kind}))
			}
			if c.first != lab.Keelson {
				become(c.first)
			}
			b := f.sharedDir(node2)
			pod := b.startRestartable("all")
			sandbox := f.SandboxPID(node2, pod)

			b.cue("fail")
			f.Await(pod.Name, "is in the middle of its restart", c.when)
			become(c.next)
			f.Await(pod.Name, "runs its init container again", initRunsAgain)
			b.cue("go")
			pod = f.Await(pod.Name, "runs its app again", labtest.Restarted("app", 1))
			f.Eventually("one more run of each container", b.journalIs("init", "app", "init", "app"))
			if side := labtest.StatusOf(pod, "side"); side.RestartCount != 1 || restartingAll(pod) || f.SandboxPID(node2, pod) != sandbox {
				t.Errorf("the pod has another sandbox, or the wrong status: %+v", pod.Status)
			}
			if c.next == lab.Keelson && c.first == lab.Keelson {
				if got := f.Logs(pod.Name, v1.PodLogOptions{Container: "side", Previous: true}); got != "failing\n" {
					t.Errorf("the sidecar's previous log is %q", got)
				}
			}
		})
	}
}
