package cluster

import (
	"fmt"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/lab"
)

// startVeteran starts a pod with much to lose in a restart: a finished init
// container, a restart count, and startup and readiness probes that have passed.
func (b board) startVeteran() *v1.Pod {
	b.f.Helper()
	app := shell("app", "[ -e /board/crashed ] || { touch /board/crashed; exit 1; }; touch /tmp/up; "+idle)
	app.StartupProbe = execProbe("[ -e /tmp/up -a ! -e /board/past-startup ]")
	app.StartupProbe.FailureThreshold = 1000
	app.ReadinessProbe = execProbe("echo >>/board/probes probed")
	app.ReadinessProbe.FailureThreshold = 3
	pod := b.pod("veteran", app)
	pod.Spec.InitContainers = withBoard(shell("init", note("init")))
	pod = b.f.await(b.f.create(pod).Name, "is Ready after one restart", restarted("app", 1))
	b.cue("past-startup") // so an agent that forgot the startup probe would never find it passed
	return pod
}

// assertVeteranServesOn waits until the agent is at work again, and checks that the pod has lost nothing.
func (b board) assertVeteranServesOn(pod *v1.Pod) {
	b.f.Helper()
	b.f.settle(b.node)
	before := len(b.read("probes"))
	b.f.eventually("probing to go on", func() error { return want(len(b.read("probes")) > before, "no probe has run") })
	b.f.assertUndisturbed(pod)
	b.f.must(b.f.runsOnly(b.node, pod))
	b.f.must(b.journalIs("init")())
}

func TestAgentRestartDisturbsNoPod(t *testing.T) {
	f := serial(t)
	b := f.board(node2)
	pod := b.startVeteran()

	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		f.stopAgent(node2, signal)
		f.must(f.runsOnly(node2, pod))
		f.startAgent(node2)
		b.assertVeteranServesOn(pod)
	}
}

func TestRuntimeRestartDisturbsNoPod(t *testing.T) {
	f := serial(t)
	b := f.board(node2)
	pod := b.startVeteran()
	mortal := f.start(b.pod("mortal", shell("app", "trap 'exit 0' TERM; "+onCue("exit")+"rm /board/exit")))

	f.Cleanup(func() {
		if _, running := node2.PID("containerd"); !running {
			f.must(node2.StartContainerd(f.ctx))
		}
	})
	f.must(node2.RestartContainerd(f.ctx))
	b.assertVeteranServesOn(pod)
	b.cue("exit")
	f.await(mortal.Name, "has been seen to exit, and restarted", restarted("app", 1))
	f.eventually("the node to be Ready", func() error { return f.nodeIsReady(node2) })
}

func TestKilledSandboxIsReplacedAndInitRunsAgain(t *testing.T) {
	f := parallel(t)
	b := f.board(node1)
	pod := b.pod("phoenix", shell("app", note("app")+idle))
	pod.Spec.InitContainers = withBoard(shell("init", note("init")))
	pod = f.start(pod)
	b.awaitNotes("app")

	f.signal(node1, "KILL", f.sandboxPID(node1, pod))
	pod = f.await(pod.Name, "runs again", restarted("app", 1))
	f.eventually("both containers to have run twice", b.journalIs("init", "app", "init", "app"))
	f.must(f.runsOnly(node1, pod))
	f.eventually("the status to have the new address", func() error {
		return f.prints(pod, "ip -4 -o addr show eth0 | awk '{print $4}' | cut -d/ -f1", f.get(pod.Name).Status.PodIP)()
	})
}

func TestFinishedPodsStayFinishedWhenTheRuntimeForgetsThem(t *testing.T) {
	f := serial(t)
	b := f.board(node2)
	var finished []*v1.Pod
	for code, phase := range []v1.PodPhase{v1.PodSucceeded, v1.PodFailed} {
		pod := b.pod(fmt.Sprint("exit-", code), shell("app", note(string(phase))+fmt.Sprint("exit ", code)))
		pod.Spec.RestartPolicy = v1.RestartPolicyNever
		finished = append(finished, f.awaitEnd(f.create(pod).Name, phase))
	}

	f.stopAgent(node2, syscall.SIGTERM)
	runtime, disconnect := f.runtime(node2)
	defer disconnect()
	for _, pod := range finished {
		sandboxes, _ := f.inRuntime(node2, pod)
		for _, sandbox := range sandboxes {
			_, err := runtime.RemovePodSandbox(f.ctx, &rt.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
			f.must(err)
		}
	}
	f.startAgent(node2)
	f.settle(node2)

	for code, before := range finished {
		after := f.get(before.Name)
		if end := statusOf(after, "app").State.Terminated; after.Status.Phase != before.Status.Phase || end == nil || int(end.ExitCode) != code {
			t.Errorf("pod %s went from %s with code %d to %s with %v", before.Name, before.Status.Phase, code, after.Status.Phase, end)
		}
		if sandboxes, _ := f.inRuntime(node2, before); len(sandboxes) > 0 {
			t.Errorf("pod %s has a new sandbox", before.Name)
		}
	}
	f.must(b.journalIs("Succeeded", "Failed")())
}

func TestRunningPodOutlivesTheLabelThatAdmittedIt(t *testing.T) {
	f := serial(t)
	label := func(value string) {
		patch := fmt.Sprintf(`{"metadata":{"labels":{%q:%s}}}`, f.ns, value)
		_, err := client.CoreV1().Nodes().Patch(f.ctx, node2.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
		f.must(err)
	}
	label(`"chosen"`)
	f.Cleanup(func() { label("null") })
	pod := newPod("choosy", node2, shell("app", idle))
	pod.Spec.NodeSelector = map[string]string{f.ns: "chosen"}
	pod = f.start(pod)

	f.stopAgent(node2, syscall.SIGTERM)
	label("null")
	f.startAgent(node2)
	f.settle(node2)
	f.assertUndisturbed(pod)
	f.must(f.runsOnly(node2, pod))
}

func TestTakeoverFromStockRestartsNothing(t *testing.T) {
	f := serial(t)
	b := f.board(node2)
	f.stopAgent(node2, syscall.SIGTERM)
	f.must(node2.Start(f.ctx, lab.Agent{Kind: lab.Stock}))
	f.save(f.manifestFile(node2, "", ""), f.manifest("1"))
	configured := f.create(f.configuredPod(node2, shell("app", idle)))
	veteran := b.startVeteran()
	configured = f.await(configured.Name, "is Ready", isReady)
	static := f.awaitMirror(node2, "1")

	f.stopAgent(node2, syscall.SIGTERM)
	f.startAgent(node2)
	b.assertVeteranServesOn(veteran)
	f.editSettings(configured, "green")
	for _, pod := range []*v1.Pod{configured, static} {
		f.assertUndisturbed(pod)
		f.must(f.runsOnly(node2, pod))
	}
}
