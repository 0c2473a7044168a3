package kubeadm

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func startNode(f *labtest.Fixture, node *lab.Node, flags ...string) *v1.Node {
	f.Helper()
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, NoProxy: true, Flags: flags}))
	f.Must(node.WaitReady(f.Ctx))
	return getNode(f, node)
}

func getNode(f *labtest.Fixture, node *lab.Node) *v1.Node {
	f.Helper()
	object, err := f.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
	f.Must(err)
	return object
}

// shownIPs starts a pod, and returns the hostIPs and podIPs that it sees through the downward API.
func shownIPs(f *labtest.Fixture, node *lab.Node, name string, hostNetwork bool) (host, pod string) {
	f.Helper()
	app := labtest.Shell("app", `echo "$hostIPs $podIPs"`)
	for _, field := range []string{"hostIPs", "podIPs"} {
		app.Env = append(app.Env, v1.EnvVar{Name: field, ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status." + field}}})
	}
	spec := labtest.NewPod(name, node, app)
	spec.Spec.HostNetwork, spec.Spec.RestartPolicy = hostNetwork, v1.RestartPolicyNever
	f.AwaitEnd(f.Create(spec).Name, v1.PodSucceeded)
	host, pod, _ = strings.Cut(strings.TrimSpace(f.Logs(name, v1.PodLogOptions{})), " ")
	return host, pod
}

func TestAnExternalCloudProviderOwnsTheNodesAddresses(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[2]
	uninitialized := func(taint v1.Taint) bool {
		return taint.Key == "node.cloudprovider.kubernetes.io/uninitialized" && taint.Effect == v1.TaintEffectNoSchedule
	}
	object := startNode(f, node, "--cloud-provider=external")
	if !slices.ContainsFunc(object.Spec.Taints, uninitialized) {
		t.Errorf("the node registered with the taints %v", object.Spec.Taints)
	}
	if got := object.Annotations["alpha.kubernetes.io/provided-node-ip"]; got != node.IP {
		t.Errorf("provided-node-ip is %q, want %s", got, node.IP)
	}

	// What a cloud controller does.
	nodes := f.Client.CoreV1().Nodes()
	want := []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: node.IP}, {Type: v1.NodeExternalIP, Address: "203.0.113.7"}, {Type: v1.NodeHostName, Address: "in-the-cloud"}}
	f.Eventually("the cloud's addresses to be stored", func() error {
		object = getNode(f, node)
		object.Status.Addresses = want
		_, err := nodes.UpdateStatus(f.Ctx, object, metav1.UpdateOptions{})
		return err
	})
	_, err := nodes.Patch(f.Ctx, node.Name, types.MergePatchType, []byte(`{"spec":{"providerID":"cloud://3","taints":null}}`), metav1.PatchOptions{})
	f.Must(err)

	// The new capacity shows when the restarted agent has written its status.
	f.Must(node.Stop(f.Ctx))
	startNode(f, node, "--cloud-provider=external", "--max-pods=77")
	f.Eventually("a status from the restarted agent", func() error {
		object = getNode(f, node)
		return labtest.Want(object.Status.Capacity.Pods().Value() == 77, "the capacity is %v", object.Status.Capacity.Pods())
	})
	if !slices.Equal(object.Status.Addresses, want) || object.Spec.ProviderID != "cloud://3" || slices.ContainsFunc(object.Spec.Taints, uninitialized) {
		t.Errorf("the cloud's work was undone: addresses %v, spec %+v", object.Status.Addresses, object.Spec)
	}
	if host, _ := shownIPs(f, node, "plain", false); host != node.IP {
		t.Errorf("a pod has the hostIPs %q, want %s", host, node.IP)
	}
}

func TestADualStackNodeGivesPodsBothAddresses(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[3]
	const second = "fd00:30::14"
	f.On(node, "echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6 && ip address add "+second+"/64 dev eth0 nodad")
	both := node.IP + "," + second
	want := []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: node.IP}, {Type: v1.NodeInternalIP, Address: second}, {Type: v1.NodeHostName, Address: node.Name}}
	if got := startNode(f, node, "--node-ip="+both).Status.Addresses; !slices.Equal(got, want) {
		t.Errorf("the node has the addresses %v, want %v", got, want)
	}
	if host, _ := shownIPs(f, node, "plain", false); host != both {
		t.Errorf("a pod has the hostIPs %q, want %s", host, both)
	}
	if host, pod := shownIPs(f, node, "host-network", true); host != both || pod != both {
		t.Errorf("a pod on the host's network has the hostIPs %q and the podIPs %q, want %s", host, pod, both)
	}
}
