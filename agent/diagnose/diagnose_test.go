package diagnose

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/pod"
	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/eviction"
	"keelson/internal/diagnosis"
	"keelson/internal/steps"
	"keelson/network/proxy/service"
)

var now = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)

// expect checks the blocking step, which must be among the steps, and some of the problem's words.
func expect(t *testing.T, r diagnosis.Report, step, words string) {
	t.Helper()
	switch text := fmt.Sprint(r.Problem); {
	case (r.Problem == nil) != (step == ""):
		t.Errorf("the problem is %s, want one at %q", text, step)
	case r.Problem != nil && (r.Problem.Step != step || !strings.Contains(text, words) || !strings.Contains(fmt.Sprint(r.Steps), "{"+step+" ")):
		t.Errorf("the problem is %s among %v, want %q at %q", text, r.Steps, words, step)
	}
}

func running(kind plan.Kind, container string, age time.Duration) pod.Attempt {
	return pod.Attempt{Action: plan.Action{Kind: kind, Container: container}, Step: steps.Step{Kind: kind.String(), Subject: container, Start: now.Add(-age)}}
}

func failed(kind plan.Kind, container, cause string) pod.Attempt {
	w := running(kind, container, time.Minute)
	w.End, w.Error, w.Failure = w.Start, cause, &plan.Failure{Message: cause, Count: 1, RetryAt: now}
	return w
}

func crashed(name string, code int32, reason string) []v1.ContainerStatus {
	return []v1.ContainerStatus{{Name: name, RestartCount: 2, LastTerminationState: v1.ContainerState{
		Terminated: &v1.ContainerStateTerminated{ExitCode: code, Reason: reason, ContainerID: "fake://1"},
	}}}
}

func TestTheFirstBrokenLinkOfAPod(t *testing.T) {
	ready := func(d *pod.Diagnostics) {
		d.Pod.Status.Phase, d.Pod.Status.Conditions = v1.PodRunning, []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}}
	}
	deleted := func(d *pod.Diagnostics) { d.Pod.DeletionTimestamp, d.Terminating = &metav1.Time{Time: now}, true }
	for name, c := range map[string]struct {
		edit        func(*pod.Diagnostics)
		step, words string
	}{
		"a routine refresh is no problem": {func(d *pod.Diagnostics) { ready(d); d.Attempts = []pod.Attempt{running(plan.Mount, "", 0)} }, "", ""},
		"a refresh that hangs is":         {func(d *pod.Diagnostics) { ready(d); d.Attempts = []pod.Attempt{running(plan.Mount, "", time.Minute)} }, "volumes", "waited 1m0s"},
		"a silent runtime comes before all": {func(d *pod.Diagnostics) {
			d.RuntimeRead, d.Attempts = steps.Step{Start: now.Add(-time.Minute)}, []pod.Attempt{failed(plan.Mount, "", "x")}
		}, "runtime", "not answered"},
		"waiting for room": {func(d *pod.Diagnostics) { d.Admitted, d.WaitsFor = time.Time{}, []string{"shop/old"} }, "admission", "shop/old"},
		"the volume, not the step": {func(d *pod.Diagnostics) {
			w := failed(plan.Mount, "", `secret "db" not found`)
			w.Parts = []steps.Step{{Kind: "volume", Subject: "ok", End: now}, {Kind: "volume", Subject: "db", End: now, Error: "x"}}
			d.Attempts = []pod.Attempt{w}
		}, "volume db", "create it"},
		"a missing env file": {func(d *pod.Diagnostics) {
			d.Attempts = []pod.Attempt{failed(plan.Start, "app", `variable "A": cannot read key "K" from env file "env" of volume "v": open "env": no such file or directory`)}
		}, "start app", "have an init container write that file"},
		"a missing key of an env file": {func(d *pod.Diagnostics) {
			d.Attempts = []pod.Attempt{failed(plan.Start, "app", `variable "A": environment variable key "K" not found in file "env" of volume "v", or its value is empty`)}
		}, "start app", "write a line KEY='value'"},
		"an init container before a later pull": {func(d *pod.Diagnostics) {
			d.Attempts, d.Pod.Status.InitContainerStatuses = []pod.Attempt{failed(plan.Pull, "app", "not found")}, crashed("init", 3, "Error")
		}, "run init", "last words"},
		"a signal":         {func(d *pod.Diagnostics) { d.Pod.Status.ContainerStatuses = crashed("app", 139, "Error") }, "run app", "SIGSEGV"},
		"a kill by memory": {func(d *pod.Diagnostics) { d.Pod.Status.ContainerStatuses = crashed("app", 137, "OOMKilled") }, "run app", "killed for lack of memory"},
		"a kill by a probe": {func(d *pod.Diagnostics) {
			d.Pod.Status.ContainerStatuses = crashed("app", 137, "Error")
			d.Containers = map[string]pod.ContainerDiagnostics{"app": {KillCause: "failed liveness probe", ProbeMessage: "connection refused"}}
		}, "run app", "nothing listens"},
		"old failures do not hold up a deletion": {func(d *pod.Diagnostics) {
			deleted(d)
			d.Attempts = []pod.Attempt{failed(plan.Pull, "app", "not found"), running(plan.PreStop, "app", time.Minute)}
		}, "prestop app", "preStop hook"},
		"a sandbox that came after its call timed out": {func(d *pod.Diagnostics) {
			ready(d)
			d.Attempts, d.Runtime.Sandboxes = []pod.Attempt{failed(plan.RunSandbox, "", "deadline exceeded")}, []*cri.Sandbox{{Ready: true}}
		}, "", ""},
		"a failure that nobody retries": {func(d *pod.Diagnostics) {
			ready(d)
			d.Attempts = []pod.Attempt{failed(plan.Resize, "app", "too small")}
			d.Attempts[0].Failure.RetryAt = now.Add(-time.Minute)
		}, "", ""},
		"a refresh does not hide a crash": {func(d *pod.Diagnostics) {
			d.Attempts, d.Pod.Status.ContainerStatuses = []pod.Attempt{running(plan.Mount, "", 0)}, crashed("app", 1, "Error")
		}, "run app", "code 1"},
		"a failed Job is not its sidecar's fault": {func(d *pod.Diagnostics) {
			d.Terminating, d.Pod.Spec.InitContainers[0].RestartPolicy = true, new(v1.ContainerRestartPolicyAlways)
			d.Pod.Status = v1.PodStatus{Phase: v1.PodFailed, InitContainerStatuses: crashed("init", 143, "Error"), ContainerStatuses: crashed("app", 2, "Error")}
		}, "run app", "code 2"},
		"nor is a finished one unwell": {func(d *pod.Diagnostics) {
			d.Terminating, d.Pod.Spec.InitContainers[0].RestartPolicy = true, new(v1.ContainerRestartPolicyAlways)
			d.Pod.Status = v1.PodStatus{Phase: v1.PodSucceeded, InitContainerStatuses: crashed("init", 143, "Error")}
		}, "", ""},
		"a postStart hook": {func(d *pod.Diagnostics) {
			d.Pod.Status.ContainerStatuses = crashed("app", 137, "Error")
			d.Containers = map[string]pod.ContainerDiagnostics{"app": {KillCause: "FailedPostStartHook", PostStartError: "no such table"}}
		}, "poststart app", "no such table"},
		"a sandbox that died": {func(d *pod.Diagnostics) {
			d.Runtime.Sandboxes, d.Attempts = []*cri.Sandbox{{}}, []pod.Attempt{running(plan.Stop, "app", time.Second)}
		}, "old sandbox", "has died"},
		"no spec since a restart": {func(d *pod.Diagnostics) { d.AwaitedSource = pod.SourceAPI }, "admission", "API server"},
		"not yet admitted":        {func(d *pod.Diagnostics) { d.Admitted = time.Time{} }, "admission", "not admitted"},
		"pending for no reason":   {func(*pod.Diagnostics) {}, "status", "no step"},
		"finalizers": {func(d *pod.Diagnostics) {
			deleted(d)
			d.Released, d.Pod.Finalizers = true, []string{"example.com/keep"}
		}, "finalizers", "example.com/keep"},
	} {
		t.Run(name, func(t *testing.T) {
			d := pod.Diagnostics{
				Pod:  &v1.Pod{Spec: v1.PodSpec{InitContainers: []v1.Container{{Name: "init"}}, Containers: []v1.Container{{Name: "app"}}}},
				Seen: now, Admitted: now, Runtime: cri.Pod{Containers: []*cri.Container{{ID: "1"}}},
			}
			c.edit(&d)
			expect(t, explainPod(d, podOutput{lastLines: func(string) []string { return []string{"last words"} }}, now), c.step, c.words)
		})
	}
}

func TestTheFirstBrokenLinkOfAService(t *testing.T) {
	address := service.Address{IP: netip.MustParseAddr("10.96.0.5"), Port: 80, Protocol: service.TCP}
	backend := netip.MustParseAddrPort("10.244.1.7:8080")
	for name, c := range map[string]struct {
		edit        func(*serviceFacts)
		step, words string
	}{
		"whole":       {func(*serviceFacts) {}, "", ""},
		"a near miss": {func(f *serviceFacts) { f.Selector, f.Endpoints = "app=wbe", nil }, "selector", "web-1 has app=web"},
		"no slice":    {func(f *serviceFacts) { f.Endpoints = nil }, "endpoints", "matches web-1"},
		"unready":     {func(f *serviceFacts) { f.Endpoints[0].Ready = false }, "endpoints", "web-1 (10.244.1.7)"},
		"local":       {func(f *serviceFacts) { f.Frontends[0].Backends, f.Frontends[0].Drop = nil, true }, "ClusterIP 10.96.0.5:80/tcp", "internalTrafficPolicy"},
		"flushed":     {func(f *serviceFacts) { f.kernel = nil }, "kernel", "lacks 10.96.0.5:80"},
		"stale":       {func(f *serviceFacts) { f.kernel[0].Backends = nil }, "kernel", "to nothing, not to 10.244.1.7:8080"},
		"deaf":        {func(f *serviceFacts) { f.dials[backend] = syscall.ECONNREFUSED }, "target port", "port 8080"},
	} {
		t.Run(name, func(t *testing.T) {
			f := serviceFacts{
				Snapshot: service.Snapshot{
					Selector: "app=web", Endpoints: []service.Endpoint{{IP: backend.Addr(), Ready: true}},
					Frontends: []service.Frontend{{Address: address, Backends: []service.Backend{{IP: backend.Addr(), Port: backend.Port()}}}},
				},
				pods: []*v1.Pod{{
					ObjectMeta: metav1.ObjectMeta{Name: "web-1", Labels: map[string]string{"app": "web"}},
					Status:     v1.PodStatus{PodIPs: []v1.PodIP{{IP: "10.244.1.7"}}},
				}},
				kernel: []service.Listing{{Address: address, Backends: []netip.AddrPort{backend}}}, dials: map[netip.AddrPort]error{backend: nil},
			}
			c.edit(&f)
			expect(t, explainService(f), c.step, c.words)
		})
	}
}

func TestPressureIsExplainedByItsOwnSignal(t *testing.T) {
	node := &v1.Node{Status: v1.NodeStatus{Conditions: []v1.NodeCondition{{Type: v1.NodeDiskPressure, Status: v1.ConditionTrue}, {Type: v1.NodeReady, Status: v1.ConditionTrue}}}}
	crossed := []eviction.ThresholdStatus{{Level: 10, Headroom: -1}}
	r := explainNode(node, []eviction.SignalStatus{{Signal: "pid.available", Thresholds: crossed}, {Signal: "nodefs.inodesFree", Thresholds: crossed, Next: "shop/web"}}, nil, now)
	expect(t, r, "DiskPressure", "nodefs.inodesFree")
	if got := r.Signals[1]; r.Status != "Ready" || got.Next != "shop/web" || got.Unit != "inodes" {
		t.Errorf("the node is %s, with the signal %+v", r.Status, got)
	}
}
