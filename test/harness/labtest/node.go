package labtest

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/lab"
)

// On runs a script on a node, and returns what it prints.
func (f *Fixture) On(node *lab.Node, script string) string {
	f.Helper()
	out, err := node.Run(f.Ctx, "sh", "-c", script)
	f.Must(err)
	return strings.TrimSpace(out)
}

// Exec runs a script in a pod's container app, and returns what it prints.
func (f *Fixture) Exec(pod *v1.Pod, script string) (string, error) {
	out, err := f.Cluster.Kubectl(f.Ctx, "exec", "-n", f.NS, pod.Name, "-c", "app", "--", "sh", "-c", script)
	return strings.TrimSpace(out), err
}

// Prints returns a check that a script in a pod prints this text.
func (f *Fixture) Prints(pod *v1.Pod, script, text string) func() error {
	return func() error {
		got, err := f.Exec(pod, script)
		if err != nil {
			return err
		}
		return Want(got == text, "in pod %s, %q printed %q, want %q", pod.Name, script, got, text)
	}
}

// AgentLog returns what the node's agent has logged over all its starts.
func AgentLog(node *lab.Node) string {
	text, err := node.Log()
	if err != nil {
		return err.Error()
	}
	return text
}

// StopAgent ends a node's agent with SIGTERM or SIGKILL. When the test ends,
// the node gets back the agent that it had. Only a serial test may call it.
func (f *Fixture) StopAgent(node *lab.Node, signal syscall.Signal) {
	f.Helper()
	if _, known := f.originalAgents[node]; !known {
		f.originalAgents[node] = node.Agent()
	}
	f.Cleanup(func() {
		if original := f.originalAgents[node]; len(node.PIDs()) == 0 || !reflect.DeepEqual(node.Agent(), original) {
			f.Must(node.Kill(f.Ctx)) // SIGTERM would wait for calls that the test has stalled
			f.Must(node.Start(f.Ctx, original))
		}
	})
	if signal == syscall.SIGKILL {
		f.Must(node.Kill(f.Ctx))
	} else {
		f.Must(node.Stop(f.Ctx))
	}
}

// StartAgent starts Keelson, after StopAgent, with further flags.
func (f *Fixture) StartAgent(node *lab.Node, flags ...string) {
	f.Helper()
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Flags: flags}))
}

// RestartAgent gives Keelson further flags until the test ends.
func (f *Fixture) RestartAgent(node *lab.Node, flags ...string) {
	f.Helper()
	f.StopAgent(node, syscall.SIGTERM)
	f.StartAgent(node, flags...)
}

// Reconfigure gives Keelson further fields of its configuration until the test ends.
func (f *Fixture) Reconfigure(node *lab.Node, fields string) {
	f.Helper()
	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Config: fields}))
}

// Delay puts the API server a round trip away from a node until the test ends.
func (f *Fixture) Delay(node *lab.Node, roundTrip time.Duration) {
	f.Helper()
	f.Must(node.Delay(f.Ctx, roundTrip))
	f.Cleanup(func() { f.Must(node.Delay(f.Ctx, 0)) })
}

func (f *Fixture) NodeIsReady(node *lab.Node) error {
	f.Helper()
	object, err := f.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
	f.Must(err)
	return Want(slices.ContainsFunc(object.Status.Conditions, func(c v1.NodeCondition) bool {
		return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
	}), "%s is not Ready: %v", node.Name, object.Status.Conditions)
}

// ProxyRuntime puts a proxy between Keelson and its runtime until the test ends.
func (f *Fixture) ProxyRuntime(node *lab.Node, flags ...string) *criproxy.Proxy {
	f.Helper()
	socket := "/run/" + f.NS + ".sock"
	proxy, err := criproxy.Start(node.Path(socket), node.Path(lab.RuntimeSocket))
	f.Must(err)
	f.Cleanup(func() { f.Must(proxy.Close()) })
	f.RestartAgent(node, append(flags, "--container-runtime-endpoint=unix://"+socket)...)
	return proxy
}

// Settle starts a new pod and deletes it. An agent that has done that
// has seen all its pods, and had the time to act on them.
func (f *Fixture) Settle(node *lab.Node) {
	f.Helper()
	pod := f.Start(NewPod("canary", node, v1.Container{Name: "app", Image: lab.Pause}))
	f.Delete(pod.Name, 1)
	f.AwaitGone(pod.Name)
}

// Runtime connects to a node's runtime, past the agent. The caller closes the connection.
func (f *Fixture) Runtime(node *lab.Node) (runtime rt.RuntimeServiceClient, disconnect func()) {
	f.Helper()
	conn, err := grpc.NewClient("unix://"+node.Path(lab.RuntimeSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.Must(err)
	return rt.NewRuntimeServiceClient(conn), func() { _ = conn.Close() }
}

// InRuntime lists what the runtime has under a pod's name, so it serves for mirror pods too.
func (f *Fixture) InRuntime(node *lab.Node, pod *v1.Pod) ([]*rt.PodSandbox, []*rt.Container) {
	f.Helper()
	runtime, disconnect := f.Runtime(node)
	defer disconnect()
	labels := map[string]string{"io.kubernetes.pod.namespace": f.NS, "io.kubernetes.pod.name": pod.Name}
	sandboxes, err := runtime.ListPodSandbox(f.Ctx, &rt.ListPodSandboxRequest{Filter: &rt.PodSandboxFilter{LabelSelector: labels}})
	f.Must(err)
	containers, err := runtime.ListContainers(f.Ctx, &rt.ListContainersRequest{Filter: &rt.ContainerFilter{LabelSelector: labels}})
	f.Must(err)
	return sandboxes.GetItems(), containers.GetContainers()
}

// RunsOnly checks that the runtime runs just those containers that this version of the pod shows as running.
func (f *Fixture) RunsOnly(node *lab.Node, pod *v1.Pod) error {
	f.Helper()
	var shown, running []string
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if s.State.Running != nil {
			shown = append(shown, s.ContainerID)
		}
	}
	_, containers := f.InRuntime(node, pod)
	for _, c := range containers {
		if c.GetState() == rt.ContainerState_CONTAINER_RUNNING {
			running = append(running, f.Cluster.Runtime.Name()+"://"+c.GetId())
		}
	}
	slices.Sort(shown)
	slices.Sort(running)
	return Want(len(shown) > 0 && slices.Equal(shown, running), "pod %s runs %q, want %q", pod.Name, running, shown)
}

// SandboxPID returns the process, as the node numbers it, of a pod's only sandbox.
func (f *Fixture) SandboxPID(node *lab.Node, pod *v1.Pod) int {
	f.Helper()
	sandboxes, _ := f.InRuntime(node, pod)
	if len(sandboxes) != 1 {
		f.Fatalf("pod %s has %d sandboxes, want one", pod.Name, len(sandboxes))
	}
	runtime, disconnect := f.Runtime(node)
	defer disconnect()
	status, err := runtime.PodSandboxStatus(f.Ctx, &rt.PodSandboxStatusRequest{PodSandboxId: sandboxes[0].GetId(), Verbose: true})
	f.Must(err)
	var info struct{ PID int }
	f.Must(json.Unmarshal([]byte(status.GetInfo()["info"]), &info))
	f.Must(Want(info.PID > 1, "the runtime names no process for the sandbox of pod %s", pod.Name))
	return info.PID
}

func (f *Fixture) Signal(node *lab.Node, name string, pid int) {
	f.Helper()
	f.On(node, fmt.Sprintf("kill -%s %d", name, pid))
}
