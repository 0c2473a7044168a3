package cni

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

func TestTheBridgeNetworkNeedsNoAddOn(t *testing.T) {
	f, nodes := labtest.Begin(t, cluster), cluster.Nodes
	for i, node := range nodes {
		other := nodes[1-i]
		replace(f, node, labConfig, "")
		f.On(node, "ip route del "+other.PodCIDR+"; echo 0 >/proc/sys/net/ipv4/ip_forward")
		f.Cleanup(func() {
			f.On(node, "rm -f /etc/cni/net.d/10-keelson.conflist; nft delete table inet keelson-pods; ip route replace "+other.PodCIDR+" via "+other.IP)
		})
		f.RestartAgent(node, "--pod-network=bridge", "--network-policy=false") // which would need the rights that come later
	}
	var pods []*v1.Pod
	for _, node := range nodes {
		pod := labtest.NewPod(node.Name, node, v1.Container{Name: "app", Image: lab.Agnhost, Args: []string{"netexec", "--http-port=8080", "--udp-port=-1"}})
		pod.Labels = map[string]string{"on": node.Name}
		f.Create(pod)
	}
	for _, node := range nodes {
		pods = append(pods, f.Await(node.Name, "is Ready", labtest.IsReady))
	}
	client := pods[0]
	seenAs := func(what, address, source string) {
		f.Helper()
		f.Eventually(what, f.Prints(client, "curl -sS -m 2 http://"+address+"/clientip | cut -d: -f1", source))
	}

	// The node's own network does not wait for the right to list Nodes.
	seenAs("masquerade toward the outside", serveOutside(f), nodes[0].IP)
	f.Eventually("the log to name the RBAC", func() error {
		return labtest.Want(strings.Contains(labtest.AgentLog(nodes[0]), "deploy/bridge-rbac.yaml"), "it does not")
	})
	rbac, err := repo.ReadFile("deploy/bridge-rbac.yaml")
	f.Must(err)
	f.Must(cluster.Apply(f.Ctx, string(rbac)))
	f.Cleanup(func() {
		_, err := cluster.Hub.RunWithInput(f.Ctx, string(rbac), "kubectl", "delete", "-f", "-")
		f.Must(err)
	})
	seenAs("a pod on the other node to see the client's own address", pods[1].Status.PodIP+":8080", client.Status.PodIP)

	for i, source := range []string{strings.TrimSuffix(nodes[0].PodCIDR, "0/24") + "1", client.Status.PodIP} {
		service, err := f.Client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
			ObjectMeta: metav1.ObjectMeta{Name: nodes[i].Name},
			Spec:       v1.ServiceSpec{Selector: pods[i].Labels, Ports: []v1.ServicePort{{Port: 8080}}},
		}, metav1.CreateOptions{})
		f.Must(err)
		// A pod that reaches itself is seen as the gateway.
		seenAs("the Service of the pod on "+nodes[i].Name, service.Spec.ClusterIP+":8080", source)
	}

	f.On(nodes[0], "ip route flush proto 107; nft delete table inet keelson-pods")
	seenAs("the route to be repaired", pods[1].Status.PodIP+":8080", client.Status.PodIP)
	seenAs("masquerade to be repaired", serveOutside(f), nodes[0].IP)
}

// serveOutside tells each client its address, from the hub, which is no node.
func serveOutside(f *labtest.Fixture) string {
	f.Helper()
	var listener net.Listener
	f.Must(cluster.Hub.InNetwork(func() (err error) {
		listener, err = net.Listen("tcp4", cluster.Hub.IP+":0")
		return err
	}))
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.RemoteAddr)
	})}
	go func() { _ = server.Serve(listener) }()
	f.Cleanup(func() { _ = server.Close() })
	return listener.Addr().String()
}
