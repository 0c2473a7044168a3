package addons

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

const (
	routerModule  = "github.com/cloudnativelabs/kube-router/v2"
	routerVersion = "v2.1.0"
)

// kube-router writes the CNI configuration, learns the routes to other nodes' pods over BGP, and enforces NetworkPolicy.
func TestANetworkAddOnBringsUpNodesThatHaveNoNetwork(t *testing.T) {
	f := begin(t)
	manifest := f.pushRouter()
	f.removeLabNetwork()
	f.logOnFailure("--namespace=kube-system", "--selector=k8s-app=kube-router")

	// The agent reaches the API server through its Service, so the proxy must serve a node that is not Ready.
	f.Kubectl("apply", "--namespace=kube-system", "--filename="+manifest)
	for _, node := range cluster.Nodes {
		f.Eventually(node.Name+" to be Ready", func() error { return f.NodeIsReady(node) })
	}
	// The add-on's first file has no range yet. Pods that start meanwhile must recover.
	one, two := f.serve("one", node1), f.serve("two", node2)
	f.awaitAnswer(one, two.Status.PodIP+":8080/cgi-bin/client", one.Status.PodIP)
	f.awaitAnswer(two, one.Status.PodIP+":8080/cgi-bin/client", two.Status.PodIP)
	if route := f.On(node1, "ip route show "+node2.PodCIDR); !strings.Contains(route, "via "+node2.IP) {
		t.Errorf("node1's route to node2's pods is %q", route)
	}
	service := f.expose(two)
	f.awaitAnswer(one, service+"/cgi-bin/client", one.Status.PodIP)

	// Both programs write to the same iptables tables, and neither may undo the other's rules.
	friend := f.serve("friend", node1)
	f.Must(cluster.Apply(f.Ctx, `{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: friends},
  spec: {podSelector: {matchLabels: {app: two}}, ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}]}]}}`, "--namespace="+f.NS))
	refused := f.Prints(one, "timeout 5 wget -qO- http://"+service+" || echo refused", "refused")
	f.Eventually("the policy to be enforced", refused)
	f.awaitAnswer(friend, service, two.Name)
	for _, node := range cluster.Nodes {
		f.Must(node.Kill(f.Ctx))
		f.Must(node.Start(f.Ctx, node.Agent()))
		f.Settle(node)
	}
	f.awaitAnswer(friend, service, two.Name)
	f.Must(refused())
	f.awaitAnswer(two, f.expose(one), one.Name)
	f.AssertUndisturbed(two)
}

// pushRouter builds kube-router's image, and returns the path of its manifest for kubeadm's clusters.
func (f fixture) pushRouter() string {
	f.Helper()
	program, err := cluster.Cache.Tool(f.Ctx, "kube-router", routerModule+"/cmd/kube-router", routerVersion)
	f.Must(err)
	source, err := exec.CommandContext(f.Ctx, "go", "-C", filepath.Dir(program), "list", "-m", "-f", "{{.Dir}}", routerModule).Output()
	f.Must(err)
	f.push("cloudnativelabs/kube-router:latest", registry.Config{Entrypoint: []string{"/kube-router"}}, f.netfilter(), registry.Layer{"kube-router": {Source: program}})
	return filepath.Join(strings.TrimSpace(string(source)), "daemonset/kubeadm-kuberouter.yaml")
}

// removeLabNetwork takes the lab's CNI configuration, bridge and routes from the nodes. They do not come back, so later
// tests run on the add-on's network.
func (f fixture) removeLabNetwork() {
	f.Helper()
	for _, node := range cluster.Nodes {
		f.Must(node.OwnUsr(f.Ctx)) // the runtime makes the manifest's /lib/modules if it is missing
		f.On(node, "set -e; test -L /lib; rm /etc/cni/net.d/10-lab.conflist; ip route flush root 10.244.0.0/16; ip link delete cni0 || true")
		f.Must(node.RestartRuntime(f.Ctx))
	}
	for _, node := range cluster.Nodes {
		f.Eventually(node.Name+" to lose its network", func() error { return labtest.Want(f.NodeIsReady(node) != nil, "it is Ready") })
	}
}
