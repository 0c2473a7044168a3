package cluster

import (
	"fmt"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// startPodWithHistory starts a pod with much to lose in a restart: a finished init
// container, a restart count, and startup and readiness probes that have passed.
func (b sharedDir) startPodWithHistory() *v1.Pod {
	b.f.Helper()
	app := labtest.Shell("app", "[ -e /board/crashed ] || { touch /board/crashed; exit 1; }; touch /tmp/up; "+labtest.Idle)
	app.StartupProbe = labtest.ExecProbe("[ -e /tmp/up -a ! -e /board/past-startup ]")
	app.StartupProbe.FailureThreshold = 1000
	app.ReadinessProbe = labtest.ExecProbe("echo >>/board/probes probed")
	app.ReadinessProbe.FailureThreshold = 3
	pod := b.pod("veteran", app)
	pod.Spec.InitContainers = withSharedDir(labtest.Shell("init", note("init")))
	pod = b.f.Await(b.f.Create(pod).Name, "is Ready after one restart", labtest.Restarted("app", 1))
	b.cue("past-startup") // so an agent that forgot the startup probe would never find it passed
	return pod
}

// assertHistoryKept waits until the agent is at work again, and checks that the pod has lost nothing.
func (b sharedDir) assertHistoryKept(pod *v1.Pod) {
	b.f.Helper()
	b.f.Settle(b.node)
	before := len(b.read("probes"))
	b.f.Eventually("probing to go on", func() error { return labtest.Want(len(b.read("probes")) > before, "no probe has run") })
	b.f.AssertUndisturbed(pod)
	b.f.Must(b.f.RunsOnly(b.node, pod))
	b.f.Must(b.journalIs("init")())
}

func TestAgentRestartDisturbsNoPod(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	pod := b.startPodWithHistory()

	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		f.StopAgent(node2, signal)
		f.Must(f.RunsOnly(node2, pod))
		f.StartAgent(node2)
		b.assertHistoryKept(pod)
	}
}

func TestRuntimeRestartDisturbsNoPod(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	pod := b.startPodWithHistory()
	mortal := f.Start(b.pod("mortal", labtest.Shell("app", "trap 'exit 0' TERM; "+onCue("exit")+"rm /board/exit")))

	f.Cleanup(func() {
		if _, running := node2.PID(cluster.Runtime.Daemon()); !running {
			f.Must(node2.StartRuntime(f.Ctx))
		}
	})
	f.Must(node2.RestartRuntime(f.Ctx))
	b.assertHistoryKept(pod)
	b.cue("exit")
	f.Await(mortal.Name, "has been seen to exit, and restarted", labtest.Restarted("app", 1))
	f.Eventually("the node to be Ready", func() error { return f.NodeIsReady(node2) })
}

func TestKilledSandboxIsReplacedAndInitRunsAgain(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	pod := b.pod("phoenix", labtest.Shell("app", note("app")+labtest.Idle))
	pod.Spec.InitContainers = withSharedDir(labtest.Shell("init", note("init")))
	pod = f.Start(pod)
	b.awaitNotes("app")

	f.Signal(node1, "KILL", f.SandboxPID(node1, pod))
	pod = f.Await(pod.Name, "runs again", labtest.Restarted("app", 1))
	f.Eventually("both containers to have run twice", b.journalIs("init", "app", "init", "app"))
	f.Must(f.RunsOnly(node1, pod))
	f.Eventually("the status to have the new address", func() error {
		return f.Prints(pod, "ip -4 -o addr show eth0 | awk '{print $4}' | cut -d/ -f1", f.Get(pod.Name).Status.PodIP)()
	})
}

func TestFinishedPodsStayFinishedWhenTheRuntimeForgetsThem(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	var finished []*v1.Pod
	for code, phase := range []v1.PodPhase{v1.PodSucceeded, v1.PodFailed} {
		pod := b.pod(fmt.Sprint("exit-", code), labtest.Shell("app", note(string(phase))+fmt.Sprint("exit ", code)))
		pod.Spec.RestartPolicy = v1.RestartPolicyNever
		finished = append(finished, f.AwaitEnd(f.Create(pod).Name, phase))
	}

	f.StopAgent(node2, syscall.SIGTERM)
	runtime, disconnect := f.Runtime(node2)
	defer disconnect()
	for _, pod := range finished {
		sandboxes, _ := f.InRuntime(node2, pod)
		for _, sandbox := range sandboxes {
			_, err := runtime.RemovePodSandbox(f.Ctx, &rt.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
			f.Must(err)
		}
	}
	f.StartAgent(node2)
	f.Settle(node2)

	for code, before := range finished {
		after := f.Get(before.Name)
		if end := labtest.StatusOf(after, "app").State.Terminated; after.Status.Phase != before.Status.Phase || end == nil || int(end.ExitCode) != code {
			t.Errorf("pod %s went from %s with code %d to %s with %v", before.Name, before.Status.Phase, code, after.Status.Phase, end)
		}
		if sandboxes, _ := f.InRuntime(node2, before); len(sandboxes) > 0 {
			t.Errorf("pod %s has a new sandbox", before.Name)
		}
	}
	f.Must(b.journalIs("Succeeded", "Failed")())
}

func TestRunningPodOutlivesTheLabelThatAdmittedIt(t *testing.T) {
	f := serial(t)
	label := func(value string) {
		patch := fmt.Sprintf(`{"metadata":{"labels":{%q:%s}}}`, f.NS, value)
		_, err := client.CoreV1().Nodes().Patch(f.Ctx, node2.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
		f.Must(err)
	}
	label(`"chosen"`)
	f.Cleanup(func() { label("null") })
	pod := labtest.NewPod("choosy", node2, labtest.Shell("app", labtest.Idle))
	pod.Spec.NodeSelector = map[string]string{f.NS: "chosen"}
	pod = f.Start(pod)

	f.StopAgent(node2, syscall.SIGTERM)
	label("null")
	f.StartAgent(node2)
	f.Settle(node2)
	f.AssertUndisturbed(pod)
	f.Must(f.RunsOnly(node2, pod))
}

func TestTakeoverFromStockRestartsNothing(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	f.StopAgent(node2, syscall.SIGTERM)
	f.Must(node2.Start(f.Ctx, lab.Agent{Kind: lab.Stock}))
	f.save(f.manifestFile(node2, "", ""), f.manifest("1"))
	configured := f.Create(f.configuredPod(node2, labtest.Shell("app", labtest.Idle)))
	survivor := b.startPodWithHistory()
	configured = f.Await(configured.Name, "is Ready", labtest.IsReady)
	static := f.awaitMirror(node2, "1")

	f.StopAgent(node2, syscall.SIGTERM)
	f.StartAgent(node2)
	b.assertHistoryKept(survivor)
	f.editSettings(configured, "green")
	for _, pod := range []*v1.Pod{configured, static} {
		f.AssertUndisturbed(pod)
		f.Must(f.RunsOnly(node2, pod))
	}
}
