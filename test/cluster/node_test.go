package cluster

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/criproxy"
	"keelson/test/lab"
)

// on runs a script on a node, and returns what it prints.
func (f *fixture) on(node *lab.Node, script string) string {
	f.Helper()
	out, err := node.Run(f.ctx, "sh", "-c", script)
	f.must(err)
	return strings.TrimSpace(out)
}

// exec runs a script in a pod's container app, and returns what it prints.
func (f *fixture) exec(pod *v1.Pod, script string) (string, error) {
	out, err := cluster.Kubectl(f.ctx, "exec", "-n", f.ns, pod.Name, "-c", "app", "--", "sh", "-c", script)
	return strings.TrimSpace(out), err
}

// prints returns a check that a script in a pod prints this text.
func (f *fixture) prints(pod *v1.Pod, script, text string) func() error {
	return func() error {
		got, err := f.exec(pod, script)
		if err != nil {
			return err
		}
		return want(got == text, "in pod %s, %q printed %q, want %q", pod.Name, script, got, text)
	}
}

// agentLog returns what the node's agent has logged over all its starts.
func agentLog(node *lab.Node) string {
	text, err := node.Log()
	if err != nil {
		return err.Error()
	}
	return text
}

// stopAgent ends a node's agent with SIGTERM or SIGKILL. When the test ends,
// the node gets its usual agent back. Only a serial test may call it.
func (f *fixture) stopAgent(node *lab.Node, signal syscall.Signal) {
	f.Helper()
	f.Cleanup(func() {
		usual, last := lab.Agent{Kind: lab.Keelson}, node.Agent()
		if len(node.PIDs()) == 0 || last.Kind != usual.Kind || len(last.Flags) > 0 || last.Config != "" || last.NoProxy {
			f.must(node.Kill(f.ctx)) // SIGTERM would wait for calls that the test has stalled
			f.must(node.Start(f.ctx, usual))
		}
	})
	if signal == syscall.SIGKILL {
		f.must(node.Kill(f.ctx))
	} else {
		f.must(node.Stop(f.ctx))
	}
}

// startAgent starts Keelson, after stopAgent, with further flags.
func (f *fixture) startAgent(node *lab.Node, flags ...string) {
	f.Helper()
	f.must(node.Start(f.ctx, lab.Agent{Kind: lab.Keelson, Flags: flags}))
}

// restartAgent gives Keelson further flags until the test ends.
func (f *fixture) restartAgent(node *lab.Node, flags ...string) {
	f.Helper()
	f.stopAgent(node, syscall.SIGTERM)
	f.startAgent(node, flags...)
}

// reconfigure gives Keelson further fields of its configuration until the test ends.
func (f *fixture) reconfigure(node *lab.Node, fields string) {
	f.Helper()
	f.stopAgent(node, syscall.SIGTERM)
	f.must(node.Start(f.ctx, lab.Agent{Kind: lab.Keelson, Config: fields}))
}

func (f *fixture) nodeIsReady(node *lab.Node) error {
	f.Helper()
	object, err := client.CoreV1().Nodes().Get(f.ctx, node.Name, metav1.GetOptions{})
	f.must(err)
	return want(slices.ContainsFunc(object.Status.Conditions, func(c v1.NodeCondition) bool {
		return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
	}), "%s is not Ready: %v", node.Name, object.Status.Conditions)
}

// proxyRuntime puts a proxy between Keelson and its runtime until the test ends.
func (f *fixture) proxyRuntime(node *lab.Node, flags ...string) *criproxy.Proxy {
	f.Helper()
	socket := "/run/" + f.ns + ".sock"
	proxy, err := criproxy.Start(node.Path(socket), node.Path(lab.RuntimeSocket))
	f.must(err)
	f.Cleanup(func() { f.must(proxy.Close()) })
	f.restartAgent(node, append(flags, "--container-runtime-endpoint=unix://"+socket)...)
	return proxy
}

// settle takes a new pod through its whole life. An agent that has done that
// has seen all its pods, and had the time to act on them.
func (f *fixture) settle(node *lab.Node) {
	f.Helper()
	pod := f.start(newPod("canary", node, v1.Container{Name: "app", Image: lab.Pause}))
	f.delete(pod.Name, 1)
	f.awaitGone(pod.Name)
}

// runtime connects to a node's runtime, past the agent. The caller closes the connection.
func (f *fixture) runtime(node *lab.Node) (runtime rt.RuntimeServiceClient, disconnect func()) {
	f.Helper()
	conn, err := grpc.NewClient("unix://"+node.Path(lab.RuntimeSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.must(err)
	return rt.NewRuntimeServiceClient(conn), func() { _ = conn.Close() }
}

// inRuntime lists what the runtime has under a pod's name, so it serves for mirror pods too.
func (f *fixture) inRuntime(node *lab.Node, pod *v1.Pod) ([]*rt.PodSandbox, []*rt.Container) {
	f.Helper()
	runtime, disconnect := f.runtime(node)
	defer disconnect()
	labels := map[string]string{"io.kubernetes.pod.namespace": f.ns, "io.kubernetes.pod.name": pod.Name}
	sandboxes, err := runtime.ListPodSandbox(f.ctx, &rt.ListPodSandboxRequest{Filter: &rt.PodSandboxFilter{LabelSelector: labels}})
	f.must(err)
	containers, err := runtime.ListContainers(f.ctx, &rt.ListContainersRequest{Filter: &rt.ContainerFilter{LabelSelector: labels}})
	f.must(err)
	return sandboxes.GetItems(), containers.GetContainers()
}

// runsOnly checks that the runtime runs just those containers that this version of the pod shows as running.
func (f *fixture) runsOnly(node *lab.Node, pod *v1.Pod) error {
	f.Helper()
	var shown, running []string
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if s.State.Running != nil {
			shown = append(shown, s.ContainerID)
		}
	}
	_, containers := f.inRuntime(node, pod)
	for _, c := range containers {
		if c.GetState() == rt.ContainerState_CONTAINER_RUNNING {
			running = append(running, "containerd://"+c.GetId())
		}
	}
	slices.Sort(shown)
	slices.Sort(running)
	return want(len(shown) > 0 && slices.Equal(shown, running), "pod %s runs %q, want %q", pod.Name, running, shown)
}

// sandboxPID returns the process, as the node numbers it, of a pod's only sandbox.
func (f *fixture) sandboxPID(node *lab.Node, pod *v1.Pod) int {
	f.Helper()
	sandboxes, _ := f.inRuntime(node, pod)
	if len(sandboxes) != 1 {
		f.Fatalf("pod %s has %d sandboxes, want one", pod.Name, len(sandboxes))
	}
	runtime, disconnect := f.runtime(node)
	defer disconnect()
	status, err := runtime.PodSandboxStatus(f.ctx, &rt.PodSandboxStatusRequest{PodSandboxId: sandboxes[0].GetId(), Verbose: true})
	f.must(err)
	var info struct{ PID int }
	f.must(json.Unmarshal([]byte(status.GetInfo()["info"]), &info))
	f.must(want(info.PID > 1, "the runtime names no process for the sandbox of pod %s", pod.Name))
	return info.PID
}

func (f *fixture) signal(node *lab.Node, name string, pid int) {
	f.Helper()
	f.on(node, fmt.Sprintf("kill -%s %d", name, pid))
}
