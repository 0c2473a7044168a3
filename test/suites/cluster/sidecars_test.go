package cluster

import (
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/labtest"
)

func sidecar(name, script string) v1.Container {
	c := labtest.Shell(name, script)
	c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	return c
}

func TestSidecarsStartupProbeGatesWhatFollows(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	first := sidecar("first", note("first")+labtest.Idle)
	first.StartupProbe = labtest.ExecProbe("[ -e /board/started ]")
	first.StartupProbe.FailureThreshold = 1000
	pod := b.pod("ordered", labtest.Shell("app", note("app")+labtest.Idle))
	pod.Spec.InitContainers = withSharedDir(first, labtest.Shell("init", note("init")))
	f.Create(pod)

	b.awaitNotes("first")
	f.AwaitEvent(pod.Name, "Unhealthy", "Startup probe failed")
	f.Throughout(time.Second, b.journalIs("first"))
	if now := f.Get(pod.Name); now.Status.Phase != v1.PodPending || labtest.HasCondition(now, v1.PodInitialized) {
		t.Errorf("the pod is %s with %v, want Pending and not Initialized", now.Status.Phase, now.Status.Conditions)
	}

	b.cue("started")
	f.Await(pod.Name, "is Ready", labtest.Restarted("first", 0))
	f.Eventually("the rest to start in order", b.journalIs("first", "init", "app"))
}

func TestSidecarsStopLastAndInReverseOrder(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node2)
	// Each container notes the signal, and then holds on until its cue.
	lingering := func(name string) string {
		return "trap '" + note(name+"-signalled") + onCue(name) + "exit 0' TERM; touch /board/" + name + "-up; sleep 3600 & wait"
	}
	app := labtest.Shell("app", lingering("app"))
	app.ReadinessProbe = labtest.ExecProbe("cd /board; [ -e first-up -a -e second-up -a -e app-up ]")
	pod := b.pod("ordered", app)
	for _, name := range []string{"first", "second"} {
		c := sidecar(name, lingering(name))
		c.Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", note(name + "-hook")}}}}
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, withSharedDir(c)...)
	}
	f.Start(pod)

	f.Delete(pod.Name, 3600)
	b.awaitNotes("first-hook", "second-hook") // at once, while the app still runs
	var signalled []string
	for _, name := range []string{"app", "second", "first"} {
		signalled = append(signalled, name+"-signalled")
		b.awaitNotes(signalled...)
		f.Throughout(500*time.Millisecond, func() error {
			got := slices.DeleteFunc(b.read("journal"), func(line string) bool { return strings.HasSuffix(line, "-hook") })
			return labtest.Want(slices.Equal(got, signalled), "while %s still runs, the signals are %q", name, got)
		})
		b.cue(name)
	}
	f.AwaitGone(pod.Name)
}

func TestJobWithASidecarCompletes(t *testing.T) {
	f := parallel(t)
	// The sidecar's own exit code has no say in the pod's phase.
	pods := f.runJob(1, v1.PodSpec{
		TerminationGracePeriodSeconds: new(int64(5)),
		InitContainers:                []v1.Container{sidecar("proxy", "trap 'exit 1' TERM; sleep 3600 & wait")},
		Containers:                    []v1.Container{labtest.Shell("app", "true")},
	})
	for _, pod := range pods {
		if state := labtest.StatusOf(&pod, "proxy").State; state.Terminated == nil {
			t.Errorf("the pod is %s while its sidecar is %v", pod.Status.Phase, state)
		}
	}
}

func TestCrashedSidecarRestartsEvenIfThePodNeverDoes(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	pod := b.pod("crashing", labtest.Shell("app", labtest.Idle))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.InitContainers = withSharedDir(labtest.Shell("init", note("init")), sidecar("proxy", "trap 'exit 0' TERM; "+onCue("crash")+"rm /board/crash; exit 2"))
	before := f.Start(pod)

	b.cue("crash")
	after := f.Await(pod.Name, "has restarted its sidecar", labtest.Restarted("proxy", 1))
	if last := labtest.StatusOf(after, "proxy").LastTerminationState.Terminated; last == nil || last.ExitCode != 2 {
		t.Errorf("the sidecar's last state is %v, want code 2", last)
	}
	if labtest.StatusOf(after, "app").ContainerID != labtest.StatusOf(before, "app").ContainerID {
		t.Error("the app was restarted too")
	}
	f.Must(b.journalIs("init")())
}
