package cluster

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"

	"keelson/test/harness/labtest"
)

func (f *fixture) awaitClosed(what string, done <-chan struct{}) {
	f.Helper()
	select {
	case <-done:
	case <-time.After(labtest.WaitTimeout):
		f.Fatalf("waited %v for %s", labtest.WaitTimeout, what)
	}
}

// isPod reports whether a sandbox's configuration is for one of this test's pods.
func (f *fixture) isPod(config *rt.PodSandboxConfig, name string) bool {
	return config.GetMetadata().GetNamespace() == f.NS && config.GetMetadata().GetName() == name
}

func TestPodLivesAndEndsWithoutRuntimeEvents(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	proxy := f.ProxyRuntime(node2)
	proxy.DisableEvents()
	// The container fails on the first cue and succeeds on the second. No call of the agent's tells it so.
	pod := b.pod("unannounced", labtest.Shell("app", "if [ -e /board/fail ]; then "+onCue("finish")+"exit 0; fi; "+onCue("fail")+"exit 1"))
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod.Spec.InitContainers = withSharedDir(labtest.Shell("init", note("init")+onCue("initialized")))
	f.Create(pod)

	b.awaitNotes("init")
	b.cue("initialized")
	f.Await(pod.Name, "is Ready", labtest.Restarted("app", 0))
	f.Settle(node2) // by now the script has looked for the first cue
	b.cue("fail")
	f.Await(pod.Name, "has restarted", labtest.Restarted("app", 1))
	b.cue("finish")
	f.AwaitEnd(pod.Name, v1.PodSucceeded)
	f.Delete(pod.Name, 30)
	f.AwaitGone(pod.Name)
	if len(criproxy.Requests[*rt.GetEventsRequest](proxy)) == 0 {
		t.Error("the agent never asked the proxy for events, so it was never refused")
	}
}

func TestCreationThatTimesOutIsAdopted(t *testing.T) {
	f := serial(t)
	proxy := f.ProxyRuntime(node2, "--runtime-request-timeout=5s")
	sandboxOf := func(name string) func(*rt.RunPodSandboxRequest) bool {
		return func(r *rt.RunPodSandboxRequest) bool { return f.isPod(r.GetConfig(), name) }
	}
	containerOf := func(name string) func(*rt.CreateContainerRequest) bool {
		return func(r *rt.CreateContainerRequest) bool { return f.isPod(r.GetSandboxConfig(), name) }
	}
	faults := map[string]*criproxy.Fault{
		"sandbox-lost":   criproxy.LoseReply(proxy, sandboxOf("sandbox-lost")),
		"sandbox-late":   criproxy.DelayReply(proxy, sandboxOf("sandbox-late")),
		"container-lost": criproxy.LoseReply(proxy, containerOf("container-lost")),
		"container-late": criproxy.DelayReply(proxy, containerOf("container-late")),
	}
	for name := range faults {
		f.Create(labtest.NewPod(name, node2, labtest.Shell("app", labtest.Idle)))
	}
	for name, fault := range faults {
		pod := f.Await(name, "is Ready without a restart", labtest.Restarted("app", 0))
		if sandboxes, containers := f.InRuntime(node2, pod); len(sandboxes) != 1 || len(containers) != 1 || fault.Calls() != 1 {
			t.Errorf("pod %s has %d sandboxes and %d containers after %d calls that timed out, want one of each", name, len(sandboxes), len(containers), fault.Calls())
		}
	}
}

func TestPodSaysWhichRuntimeCallHangs(t *testing.T) {
	f := serial(t)
	proxy := f.ProxyRuntime(node2)
	leaving := f.Start(labtest.NewPod("leaving", node2, labtest.Shell("app", labtest.Idle)))
	stop := criproxy.Hold(proxy, func(r *rt.StopContainerRequest) bool {
		return "containerd://"+r.GetContainerId() == labtest.StatusOf(leaving, "app").ContainerID
	})
	create := criproxy.Hold(proxy, func(r *rt.CreateContainerRequest) bool { return f.isPod(r.GetSandboxConfig(), "coming") })

	f.Delete("leaving", 1)
	f.Create(labtest.NewPod("coming", node2, labtest.Shell("app", labtest.Idle)))
	f.awaitClosed("the call to stop", stop.Reached())
	f.awaitClosed("the call to create", create.Reached())
	f.Settle(node2)
	for pod, step := range map[string]string{"leaving": "stop container app", "coming": "start container app"} {
		if event := f.AwaitEvent(pod, "SlowStep", step); event.Type != v1.EventTypeWarning {
			t.Errorf("the event of pod %s is of type %s, want Warning", pod, event.Type)
		}
	}
	f.Await("coming", "names the step in its status", func(p *v1.Pod) bool {
		waiting := labtest.StatusOf(p, "app").State.Waiting
		return waiting != nil && strings.Contains(waiting.Message, "start container app")
	})

	stop.Release()
	create.Release()
	f.AwaitGone("leaving")
	f.Await("coming", "is Ready without a restart", labtest.Restarted("app", 0))
}

func TestFrozenShimHoldsUpOnlyItsOwnPod(t *testing.T) {
	f := serial(t)
	frozen := f.Start(labtest.NewPod("frozen", node2, labtest.Shell("app", labtest.Idle)))
	shim, err := strconv.Atoi(f.On(node2, fmt.Sprintf("sed -n 's/^PPid://p' /proc/%d/status", f.SandboxPID(node2, frozen))))
	f.Must(err)
	if name := f.On(node2, fmt.Sprintf("cat /proc/%d/comm", shim)); !strings.HasPrefix(name, "containerd-shim") {
		t.Fatalf("the sandbox's parent is %s, want a shim", name)
	}
	f.Signal(node2, "STOP", shim)
	thawed := false
	f.Cleanup(func() {
		if !thawed {
			f.Signal(node2, "CONT", shim)
		}
	})

	f.Delete(frozen.Name, 1)
	f.Settle(node2)
	// containerd gives up on a silent shim after two seconds, so the call may fail again and again rather than hang.
	f.Eventually("the pod to say what hangs", func() error {
		warnings := f.Events("involvedObject.name=frozen,type=Warning")
		for _, event := range warnings {
			if strings.Contains(event.Message, "stop container app") {
				return nil
			}
		}
		return fmt.Errorf("none of its %d warnings names the step", len(warnings))
	})
	f.Settle(node2)
	f.Must(f.NodeIsReady(node2))
	if phase := f.Get(frozen.Name).Status.Phase; phase != v1.PodRunning {
		t.Errorf("the pod is %s while its container runs", phase)
	}

	f.Signal(node2, "CONT", shim)
	thawed = true
	f.AwaitGone(frozen.Name)
}

func TestOOMKillOfAChildDrawsAnEvent(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	f.Reconfigure(node2, "singleProcessOOMKill: true") // how cgroup v1 always behaves
	hungry := labtest.Shell("hungry", onCue("eat")+"dd if=/dev/zero of=/dev/null bs=512M count=1; "+note("child-ended-with-$?")+labtest.Idle)
	hungry.Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("64Mi")}
	pod := f.Start(b.pod("parent", labtest.Shell("app", labtest.Idle), hungry))

	b.cue("eat")
	b.awaitNotes("child-ended-with-137")
	if event := f.AwaitEvent(pod.Name, "ContainerOOM", "hungry"); event.Type != v1.EventTypeWarning {
		t.Errorf("the event is of type %s, want Warning", event.Type)
	}
	f.AssertUndisturbed(pod)
}
