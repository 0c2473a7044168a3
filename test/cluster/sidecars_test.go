package cluster

import (
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func sidecar(name, script string) v1.Container {
	c := shell(name, script)
	c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	return c
}

func TestSidecarsStartupProbeGatesWhatFollows(t *testing.T) {
	f := parallel(t)
	b := f.board(node1)
	first := sidecar("first", note("first")+idle)
	first.StartupProbe = execProbe("[ -e /board/started ]")
	first.StartupProbe.FailureThreshold = 1000
	pod := b.pod("ordered", shell("app", note("app")+idle))
	pod.Spec.InitContainers = withBoard(first, shell("init", note("init")))
	f.create(pod)

	b.awaitNotes("first")
	f.awaitEvent(pod.Name, "Unhealthy", "Startup probe failed")
	f.throughout(time.Second, b.journalIs("first"))
	if now := f.get(pod.Name); now.Status.Phase != v1.PodPending || hasCondition(now, v1.PodInitialized) {
		t.Errorf("the pod is %s with %v, want Pending and not Initialized", now.Status.Phase, now.Status.Conditions)
	}

	b.cue("started")
	f.await(pod.Name, "is Ready", restarted("first", 0))
	f.eventually("the rest to start in order", b.journalIs("first", "init", "app"))
}

func TestSidecarsStopLastAndInReverseOrder(t *testing.T) {
	f := parallel(t)
	b := f.board(node2)
	// Each container notes the signal, and then holds on until its cue.
	lingering := func(name string) string {
		return "trap '" + note(name+"-signalled") + onCue(name) + "exit 0' TERM; touch /board/" + name + "-up; sleep 3600 & wait"
	}
	app := shell("app", lingering("app"))
	app.ReadinessProbe = execProbe("cd /board; [ -e first-up -a -e second-up -a -e app-up ]")
	pod := b.pod("ordered", app)
	for _, name := range []string{"first", "second"} {
		c := sidecar(name, lingering(name))
		c.Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", note(name + "-hook")}}}}
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, withBoard(c)...)
	}
	f.start(pod)

	f.delete(pod.Name, 3600)
	b.awaitNotes("first-hook", "second-hook") // at once, while the app still runs
	var signalled []string
	for _, name := range []string{"app", "second", "first"} {
		signalled = append(signalled, name+"-signalled")
		b.awaitNotes(signalled...)
		f.throughout(500*time.Millisecond, func() error {
			got := slices.DeleteFunc(b.read("journal"), func(line string) bool { return strings.HasSuffix(line, "-hook") })
			return want(slices.Equal(got, signalled), "while %s still runs, the signals are %q", name, got)
		})
		b.cue(name)
	}
	f.awaitGone(pod.Name)
}

func TestJobWithASidecarCompletes(t *testing.T) {
	f := parallel(t)
	// The sidecar's own exit code has no say in the pod's phase.
	f.runJob(1, v1.PodSpec{
		TerminationGracePeriodSeconds: new(int64(5)),
		InitContainers:                []v1.Container{sidecar("proxy", "trap 'exit 1' TERM; sleep 3600 & wait")},
		Containers:                    []v1.Container{shell("app", "true")},
	})
	for _, pod := range f.list() {
		if state := statusOf(&pod, "proxy").State; state.Terminated == nil {
			t.Errorf("the pod is %s while its sidecar is %v", pod.Status.Phase, state)
		}
	}
}

func TestCrashedSidecarRestartsEvenIfThePodNeverDoes(t *testing.T) {
	f := parallel(t)
	b := f.board(node1)
	pod := b.pod("crashing", shell("app", idle))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.InitContainers = withBoard(shell("init", note("init")), sidecar("proxy", "trap 'exit 0' TERM; "+onCue("crash")+"rm /board/crash; exit 2"))
	before := f.start(pod)

	b.cue("crash")
	after := f.await(pod.Name, "has restarted its sidecar", restarted("proxy", 1))
	if last := statusOf(after, "proxy").LastTerminationState.Terminated; last == nil || last.ExitCode != 2 {
		t.Errorf("the sidecar's last state is %v, want code 2", last)
	}
	if statusOf(after, "app").ContainerID != statusOf(before, "app").ContainerID {
		t.Error("the app was restarted too")
	}
	f.must(b.journalIs("init")())
}
