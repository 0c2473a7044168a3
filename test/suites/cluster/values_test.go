package cluster

import (
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestVariableThatIsNotUTF8IsRefusedByItsKey(t *testing.T) {
	f := parallel(t)
	secret := &v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "keys"}, Data: map[string][]byte{"signing": {'a', 0xff, 'b'}}}
	secrets := f.Client.CoreV1().Secrets(f.NS)
	_, err := secrets.Create(f.Ctx, secret, metav1.CreateOptions{})
	f.Must(err)
	app := labtest.Shell("app", labtest.Idle)
	app.Env = []v1.EnvVar{{Name: "KEY", ValueFrom: &v1.EnvVarSource{
		SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: v1.LocalObjectReference{Name: secret.Name}, Key: "signing"},
	}}}
	pod := f.Create(labtest.NewPod("signer", node1, app))

	if message := f.AwaitWaiting(pod.Name, "app", "CreateContainerConfigError").State.Waiting.Message; !strings.Contains(message, "key signing in Secret "+f.NS+"/keys") {
		t.Errorf("the message does not name the key: %s", message)
	}
	secret.Data["signing"] = []byte("aéb")
	_, err = secrets.Update(f.Ctx, secret, metav1.UpdateOptions{})
	f.Must(err)
	f.Must(f.Prints(f.Await(pod.Name, "is Ready", labtest.IsReady), "echo $KEY", "aéb")())
}

func TestSidecarsHostPortIsMapped(t *testing.T) {
	f := parallel(t)
	const hostPort = 18471
	side := labtest.Shell("side", "trap 'exit 0' TERM; echo side >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait")
	side.RestartPolicy, side.Ports = new(v1.ContainerRestartPolicyAlways), []v1.ContainerPort{{ContainerPort: 8080, HostPort: hostPort}}
	pod := labtest.NewPod("meshed", node1, labtest.Shell("app", labtest.Idle))
	pod.Spec.InitContainers = []v1.Container{side}
	f.Start(pod)

	f.Eventually("the sidecar to answer on the node's port", func() error {
		reply, err := node2.HTTP(nil).Get("http://" + net.JoinHostPort(node1.IP, fmt.Sprint(hostPort)))
		if err != nil {
			return err
		}
		return reply.Body.Close()
	})
	pod.Name = "second"
	if reason := f.AwaitEnd(f.Create(pod).Name, v1.PodFailed).Status.Reason; reason != "NodePorts" {
		t.Errorf("a second pod with that port failed with %q, want NodePorts", reason)
	}
}

func TestAddressVariablesBeforeTheCloudHasGivenTheNodeAny(t *testing.T) {
	f := serial(t)
	setAddresses := func(addresses string) {
		patch := `{"status":{"addresses":[{"type":"Hostname","address":"` + node2.Name + `"}` + addresses + `]}}`
		_, err := client.CoreV1().Nodes().Patch(f.Ctx, node2.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, "status")
		f.Must(err)
	}
	internal := `,{"type":"InternalIP","address":"` + node2.IP + `"}`
	f.StopAgent(node2, syscall.SIGTERM)
	setAddresses("")
	f.Cleanup(func() { setAddresses(internal) })
	f.Must(node2.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, NoProxy: true, Flags: []string{"--cloud-provider=external", "--node-ip="}}))
	create := func(name, field string, hostNetwork bool) *v1.Pod {
		app := labtest.Shell("app", labtest.Idle)
		app.Env = []v1.EnvVar{{Name: "ADDRESS", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: field}}}}
		pod := labtest.NewPod(name, node2, app)
		pod.Spec.HostNetwork = hostNetwork
		return f.Create(pod)
	}
	waiting := []*v1.Pod{create("one", "status.hostIP", false), create("all", "status.hostIPs", true)}
	controller := create("controller", "status.podIP", true)

	for _, pod := range waiting {
		f.AwaitWaiting(pod.Name, "app", "CreateContainerConfigError")
	}
	f.Await(controller.Name, "is Ready", labtest.IsReady)
	f.AwaitEvent(controller.Name, "PodIPUnknown", "ADDRESS")
	setAddresses(internal)
	for _, pod := range waiting {
		f.Eventually("the variable", f.Prints(f.Await(pod.Name, "is Ready", labtest.IsReady), "echo $ADDRESS", node2.IP))
	}
}
