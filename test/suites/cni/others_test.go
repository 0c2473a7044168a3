package cni

import (
	"errors"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const bridgeConfig = "/etc/cni/net.d/10-keelson.conflist"

func removeBridgeAtEnd(f *labtest.Fixture, node *lab.Node) {
	f.Cleanup(func() {
		f.On(node, "rm -f "+bridgeConfig+"; nft 'add table inet keelson-pods; delete table inet keelson-pods'")
	})
}

func TestTheBridgeIsNotStartedBesideAnotherNetwork(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[0]
	keelson, err := labtest.Program()
	f.Must(err)
	other, err := node.ReadFile(f.Ctx, labConfig)
	f.Must(err)
	hasBridge := func(want bool) func() error {
		return func() error {
			found := f.On(node, "ls /etc/cni/net.d; nft list tables")
			return labtest.Want(strings.Contains(found, "10-keelson") == want && strings.Contains(found, "keelson-pods") == want, "the node has %s", found)
		}
	}
	says := func(words string) func() error {
		return func() error {
			object, err := f.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
			f.Must(err)
			names := func(text string) bool { return strings.Contains(text, words) && strings.Contains(text, labConfig) }
			why := f.On(node, keelson+" why node | head -n 3")
			return errors.Join(
				labtest.Want(slices.ContainsFunc(object.Status.Conditions, func(c v1.NodeCondition) bool { return names(c.Message) }), "%v", object.Status.Conditions),
				labtest.Want(names(labtest.AgentLog(node)), "the log does not"), labtest.Want(names(why), "why says %s", why))
		}
	}
	removeBridgeAtEnd(f, node)
	// With the rights that policies need, the node would also report the lab's own routes, and `why` names only one cause.
	f.RestartAgent(node, "--pod-network=bridge", "--network-policy=false")
	f.Eventually("the node to name the file", says("is not started"))
	f.Must(errors.Join(hasBridge(false)(), f.NodeIsReady(node)))

	replace(f, node, labConfig, "")
	f.Eventually("the bridge to start", hasBridge(true))
	// The runtime notices the file a moment later, and until then has none.
	pod := f.Start(labtest.NewPod("bridged", node, v1.Container{Name: "app", Image: lab.Pause}))
	f.On(node, "test -e /var/lib/cni/networks/keelson/"+pod.Status.PodIP)

	f.Must(node.WriteFile(f.Ctx, labConfig, other, 0o644))
	f.Must(node.Restart(f.Ctx))
	f.Eventually("the node to name the file that comes later", says("keeps serving"))
	f.AssertUndisturbed(pod)

	f.Delete(pod.Name, 1)
	f.Must(node.Restart(f.Ctx))
	pod = f.Start(labtest.NewPod("after-a-drain", node, v1.Container{Name: "app", Image: lab.Pause}))
	f.On(node, "test -e /var/lib/cni/networks/keelson/"+pod.Status.PodIP)

	const earlier = "/etc/cni/net.d/05-earlier.conflist"
	f.Cleanup(func() { f.On(node, "rm -f "+earlier) })
	f.Must(node.WriteFile(f.Ctx, earlier, other, 0o644))
	f.Must(node.Restart(f.Ctx))
	f.Eventually("the node to name the files again", says("until its last pod has gone"))
	f.Must(hasBridge(true)())
	f.AssertUndisturbed(pod)

	f.Delete(pod.Name, 1)
	f.Eventually("the bridge to make way", hasBridge(false))
}
