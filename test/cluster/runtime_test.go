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

	"keelson/test/criproxy"
)

func (f *fixture) awaitClosed(what string, done <-chan struct{}) {
	f.Helper()
	select {
	case <-done:
	case <-time.After(patience):
		f.Fatalf("waited %v for %s", patience, what)
	}
}

// isPod reports whether a sandbox's configuration is for one of this test's pods.
func (f *fixture) isPod(config *rt.PodSandboxConfig, name string) bool {
	return config.GetMetadata().GetNamespace() == f.ns && config.GetMetadata().GetName() == name
}

func TestPodLivesAndEndsWithoutRuntimeEvents(t *testing.T) {
	f := serial(t)
	b := f.board(node2)
	proxy := f.proxyRuntime(node2)
	proxy.DisableEvents()
	// The container fails on the first cue and succeeds on the second. No call of the agent's tells it so.
	pod := b.pod("unannounced", shell("app", "if [ -e /board/fail ]; then "+onCue("finish")+"exit 0; fi; "+onCue("fail")+"exit 1"))
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod.Spec.InitContainers = withBoard(shell("init", note("init")+onCue("initialized")))
	f.create(pod)

	b.awaitNotes("init")
	b.cue("initialized")
	f.await(pod.Name, "is Ready", restarted("app", 0))
	f.settle(node2) // by now the script has looked for the first cue
	b.cue("fail")
	f.await(pod.Name, "has restarted", restarted("app", 1))
	b.cue("finish")
	f.awaitEnd(pod.Name, v1.PodSucceeded)
	f.delete(pod.Name, 30)
	f.awaitGone(pod.Name)
	if len(criproxy.Requests[*rt.GetEventsRequest](proxy)) == 0 {
		t.Error("the agent never asked the proxy for events, so it was never refused")
	}
}

func TestCreationThatTimesOutIsAdopted(t *testing.T) {
	f := serial(t)
	proxy := f.proxyRuntime(node2, "--runtime-request-timeout=5s")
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
		f.create(newPod(name, node2, shell("app", idle)))
	}
	for name, fault := range faults {
		pod := f.await(name, "is Ready without a restart", restarted("app", 0))
		if sandboxes, containers := f.inRuntime(node2, pod); len(sandboxes) != 1 || len(containers) != 1 || fault.Calls() != 1 {
			t.Errorf("pod %s has %d sandboxes and %d containers after %d calls that timed out, want one of each", name, len(sandboxes), len(containers), fault.Calls())
		}
	}
}

func TestPodSaysWhichRuntimeCallHangs(t *testing.T) {
	f := serial(t)
	proxy := f.proxyRuntime(node2)
	leaving := f.start(newPod("leaving", node2, shell("app", idle)))
	stop := criproxy.Hold(proxy, func(r *rt.StopContainerRequest) bool {
		return "containerd://"+r.GetContainerId() == statusOf(leaving, "app").ContainerID
	})
	create := criproxy.Hold(proxy, func(r *rt.CreateContainerRequest) bool { return f.isPod(r.GetSandboxConfig(), "coming") })

	f.delete("leaving", 1)
	f.create(newPod("coming", node2, shell("app", idle)))
	f.awaitClosed("the call to stop", stop.Reached())
	f.awaitClosed("the call to create", create.Reached())
	f.settle(node2)
	for pod, step := range map[string]string{"leaving": "stop container app", "coming": "start container app"} {
		if event := f.awaitEvent(pod, "SlowStep", step); event.Type != v1.EventTypeWarning {
			t.Errorf("the event of pod %s is of type %s, want Warning", pod, event.Type)
		}
	}
	f.await("coming", "names the step in its status", func(p *v1.Pod) bool {
		waiting := statusOf(p, "app").State.Waiting
		return waiting != nil && strings.Contains(waiting.Message, "start container app")
	})

	stop.Release()
	create.Release()
	f.awaitGone("leaving")
	f.await("coming", "is Ready without a restart", restarted("app", 0))
}

func TestFrozenShimHoldsUpOnlyItsOwnPod(t *testing.T) {
	f := serial(t)
	frozen := f.start(newPod("frozen", node2, shell("app", idle)))
	shim, err := strconv.Atoi(f.on(node2, fmt.Sprintf("sed -n 's/^PPid://p' /proc/%d/status", f.sandboxPID(node2, frozen))))
	f.must(err)
	if name := f.on(node2, fmt.Sprintf("cat /proc/%d/comm", shim)); !strings.HasPrefix(name, "containerd-shim") {
		t.Fatalf("the sandbox's parent is %s, want a shim", name)
	}
	f.signal(node2, "STOP", shim)
	thawed := false
	f.Cleanup(func() {
		if !thawed {
			f.signal(node2, "CONT", shim)
		}
	})

	f.delete(frozen.Name, 1)
	f.settle(node2)
	// containerd gives up on a silent shim after two seconds, so the call may fail again and again rather than hang.
	f.eventually("the pod to say what hangs", func() error {
		warnings := f.events("involvedObject.name=frozen,type=Warning")
		for _, event := range warnings {
			if strings.Contains(event.Message, "stop container app") {
				return nil
			}
		}
		return fmt.Errorf("none of its %d warnings names the step", len(warnings))
	})
	f.settle(node2)
	f.must(f.nodeIsReady(node2))
	if phase := f.get(frozen.Name).Status.Phase; phase != v1.PodRunning {
		t.Errorf("the pod is %s while its container runs", phase)
	}

	f.signal(node2, "CONT", shim)
	thawed = true
	f.awaitGone(frozen.Name)
}

func TestOOMKillOfAChildDrawsAnEvent(t *testing.T) {
	f := serial(t)
	b := f.board(node2)
	f.reconfigure(node2, "singleProcessOOMKill: true") // how cgroup v1 always behaves
	hungry := shell("hungry", onCue("eat")+"dd if=/dev/zero of=/dev/null bs=512M count=1; "+note("child-ended-with-$?")+idle)
	hungry.Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("64Mi")}
	pod := f.start(b.pod("parent", shell("app", idle), hungry))

	b.cue("eat")
	b.awaitNotes("child-ended-with-137")
	if event := f.awaitEvent(pod.Name, "ContainerOOM", "hungry"); event.Type != v1.EventTypeWarning {
		t.Errorf("the event is of type %s, want Warning", event.Type)
	}
	f.assertUndisturbed(pod)
}
