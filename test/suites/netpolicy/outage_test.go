package netpolicy

import (
	"encoding/json"
	"strings"
	"sync"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// running waits until the runtime runs a pod's container, and returns the pod's address. It needs no API server.
func (f fixture) running(node *lab.Node, name string) (pod *v1.Pod) {
	f.Helper()
	pod = &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: f.NS, Name: name}}
	f.Eventually(name+" to run", func() error {
		_, containers := f.InRuntime(node, pod)
		for _, c := range containers {
			if c.State == rt.ContainerState_CONTAINER_RUNNING {
				runtime, disconnect := f.Runtime(node)
				defer disconnect()
				reply, err := runtime.PodSandboxStatus(f.Ctx, &rt.PodSandboxStatusRequest{PodSandboxId: c.PodSandboxId, Verbose: true})
				pod.Status.PodIP, pod.Annotations = reply.GetStatus().GetNetwork().GetIp(), reply.GetInfo()
				return err
			}
		}
		return labtest.Want(false, "it does not")
	})
	return pod
}

// pidOf takes a pod from running.
func (f fixture) pidOf(pod *v1.Pod) int {
	f.Helper()
	var info struct{ PID int }
	f.Must(json.Unmarshal([]byte(pod.Annotations["info"]), &info))
	return info.PID
}

func TestPoliciesHoldWithNoAPIServerThroughARestartAndAReboot(t *testing.T) {
	if testing.Short() {
		t.Skip("takes a minute")
	}
	f, node := begin(t), cluster.Nodes[0]
	f.RestartAgent(node, "--offline-restart")
	f.policy("web", `{podSelector: {matchLabels: {app: web}}, ingress: [{from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: `+f.NS+`}},
  podSelector: {matchLabels: {app: client}}}]}]}`)
	for _, name := range []string{"web", "client", "stranger"} {
		f.Start(chatter(name, node))
	}
	holds := func(when string) {
		t.Helper()
		t.Log(when)
		web := addressOf(f.running(node, "web"))
		f.Must(f.connects(node, f.pidOf(f.running(node, "stranger")), web, false)())
		f.Eventually("the client to connect", f.connects(node, f.pidOf(f.running(node, "client")), web, true))
	}
	holds("At first")

	f.StopAgent(node, syscall.SIGTERM) // which writes the offline copy
	f.Must(cluster.StopAPIServer(f.Ctx))
	heal := sync.OnceFunc(func() { f.Must(cluster.StartAPIServer(f.Ctx)) })
	f.Cleanup(heal)
	f.StartAgent(node, "--offline-restart")
	static := chatter("static", node)
	static.APIVersion, static.Kind, static.Namespace, static.Spec.NodeName = "v1", "Pod", f.NS, ""
	manifest, err := json.Marshal(static)
	f.Must(err)
	const path = "/etc/kubernetes/manifests/static.json"
	f.Cleanup(func() { f.On(node, "rm -f "+path) })
	f.Must(node.WriteFile(f.Ctx, path, string(manifest), 0o644))
	f.Must(f.connects(node, f.pidOf(f.running(node, "static-"+node.Name)), addressOf(f.running(node, "web")), false)())
	holds("After a restart")

	f.Must(node.PowerOff(f.Ctx))
	f.Must(node.PowerOn(f.Ctx))
	f.StartAgent(node, "--offline-restart")
	holds("After a reboot")
	f.running(node, "static-"+node.Name)

	heal()
	f.Eventually("the node to be up to date", func() error {
		out, err := f.keelson(node, "why node")
		return labtest.Want(err == nil && strings.Contains(out, "nothing is in its way"), "%s%v", out, err)
	})
	holds("With the API server")
}
