package upgrade

import (
	"context"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

// With so many clients, lost affinity goes unseen once in 4,096 runs.
const stickyClients = 12

func externalIP(i int) string { return fmt.Sprint("172.31.0.", i+1) }

func clientIP(i int) string { return fmt.Sprint("172.30.0.", 200+i) }

// prepareHub gives the hub an address for each client, and routes each external IP to its node.
func prepareHub(ctx context.Context, cluster *lab.Cluster) error {
	var commands string
	for i := range stickyClients {
		commands += "addr add " + clientIP(i) + "/24 dev br0\n"
	}
	for i, node := range cluster.Nodes {
		commands += "route add " + externalIP(i) + " via " + node.IP + "\n"
	}
	_, err := cluster.Hub.RunWithInput(ctx, commands, "ip", "-batch", "-")
	return err
}

// services is the traffic through a node, and where it goes.
type services struct {
	load     labtest.Load
	stopLoad context.CancelFunc
	// clusterIP and the node ports are addresses with a port.
	clusterIP, nodePort, udpNodePort, stickyNodePort string
	// backends holds who has answered each of the clients of the Service with affinity.
	backends []string
}

func (n node) startTraffic() {
	api := n.Client.CoreV1().Services(n.NS)
	plain, err := api.Get(n.Ctx, "plain", metav1.GetOptions{})
	n.Must(err)
	sticky, err := api.Get(n.Ctx, "sticky", metav1.GetOptions{})
	n.Must(err)
	onNode := func(port v1.ServicePort) string { return fmt.Sprint(n.lab.IP, ":", port.NodePort) }
	n.clusterIP, n.nodePort = fmt.Sprint(plain.Spec.ClusterIP, ":", labtest.PeerPort), onNode(plain.Spec.Ports[0])
	n.udpNodePort, n.stickyNodePort = onNode(plain.Spec.Ports[1]), onNode(sticky.Spec.Ports[0])
	hub := n.Cluster.Hub
	for _, backend := range []string{"staying", "leaving"} {
		n.awaitAnswer(hub.Dial, n.nodePort, backend)
		n.Eventually("the Service with affinity to have the backend "+backend, func() error {
			table := n.serviceTable()
			has := regexp.MustCompile(n.NS + `/sticky .*` + regexp.QuoteMeta(n.Get(backend).Status.PodIP+":")).MatchString(table)
			return labtest.Want(has, "the kernel has\n%s", table)
		})
	}
	n.backends = n.askAsEachClient()

	// Only a process in a real pod meets the eBPF mode's hooks.
	client := n.Start(labtest.NewPod("client", n.lab, v1.Container{
		Name: "app", Image: labtest.PeerImage, Args: []string{"load", n.clusterIP, string(traffic.Fresh), string(traffic.Held)},
	}))
	n.Eventually("the client to listen", func() error {
		conn, err := hub.Dial(n.Ctx, "tcp", fmt.Sprint(client.Status.PodIP, ":", labtest.PeerPort))
		if err != nil {
			return err
		}
		return conn.Close()
	})
	n.running, n.load.Pods = append(n.running, client), []*v1.Pod{client}
	ctx, stop := context.WithCancel(n.Ctx)
	n.stopLoad = stop
	external := fmt.Sprint(n.externalIP, ":", labtest.PeerPort)
	for _, address := range []string{n.nodePort, n.stickyNodePort, external} {
		n.load.Outside.Start(ctx, hub.Dial, traffic.Fresh, address)
	}
	n.load.Outside.Start(ctx, hub.Dial, traffic.Held, external)
	// As a held stream it has TCP's long time limit, so only a lost packet fails, and not a slow one.
	overUDP := func(ctx context.Context, _, address string) (net.Conn, error) { return hub.Dial(ctx, "udp", address) }
	n.load.Outside.Start(ctx, overUDP, traffic.Held, n.udpNodePort)
	n.AssertUnbroken(&n.load, "on the release")
}

// serviceTable is what the running program reads back from the kernel.
func (n node) serviceTable() string {
	n.Helper()
	return n.On(n.lab, n.lab.Agent().Program+" services")
}

func (n node) awaitAnswer(dial traffic.Dial, address, backend string) {
	n.Helper()
	n.Eventually(backend+" to answer at "+address, func() error {
		ctx, cancel := context.WithTimeout(n.Ctx, time.Second)
		defer cancel()
		name, err := traffic.Ask(ctx, dial, address)
		return labtest.Want(name == backend, "%q did (error: %v)", name, err)
	})
}

func (n node) askAsEachClient() (backends []string) {
	n.Helper()
	for i := range stickyClients {
		name, err := traffic.Ask(n.Ctx, func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = n.Cluster.Hub.InNetwork(func() error {
				conn, err = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(clientIP(i))}}).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		}, n.stickyNodePort)
		n.Must(err)
		backends = append(backends, name)
	}
	return backends
}

func (n node) assertSameBackends() {
	n.Helper()
	if now := n.askAsEachClient(); !slices.Equal(now, n.backends) {
		n.Errorf("clients with affinity went from %q to %q", n.backends, now)
	}
}

// serveNewService shows that the proxy half which runs now has written its rules.
func (n node) serveNewService() {
	n.Helper()
	service, err := n.Client.CoreV1().Services(n.NS).Create(n.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "later"},
		Spec:       v1.ServiceSpec{Selector: map[string]string{"app": "backend"}, Ports: []v1.ServicePort{{Port: labtest.PeerPort}}},
	}, metav1.CreateOptions{})
	n.Must(err)
	n.awaitAnswer(n.lab.Dial, fmt.Sprint(service.Spec.ClusterIP, ":", labtest.PeerPort), "staying")
}

// changeServices takes a backend away, and removes a Service.
func (n node) changeServices() {
	leaving, err := n.Pods.Patch(n.Ctx, "leaving", types.MergePatchType, []byte(`{"metadata": {"labels": null}}`), metav1.PatchOptions{})
	n.Must(err)
	n.Must(n.Client.CoreV1().Services(n.NS).Delete(n.Ctx, "empty", metav1.DeleteOptions{}))
	stale := regexp.MustCompile(`.*\b(` + regexp.QuoteMeta(leaving.Status.PodIP) + `|` + n.NS + `/empty)\b.*`)
	n.Eventually("the kernel to forget both", func() error {
		line := stale.FindString(strings.Join(n.rules(), "\n"))
		return labtest.Want(line == "", "it has %s", line)
	})
	n.Eventually("new connections and the UDP flow to move", func() error {
		for stream, tally := range n.Tallies(&n.load) {
			udp := strings.Contains(stream, n.udpNodePort+" ")
			if !udp && tally.Failures > 0 { // a reply that is under way as its flow moves is lost
				n.Fatalf("%s: %+v", stream, tally)
			}
			if (udp || strings.HasPrefix(stream, string(traffic.Fresh))) && tally.Last != "staying" {
				return fmt.Errorf("%s: %+v", stream, tally)
			}
		}
		return nil
	})
	if now := n.askAsEachClient(); slices.Contains(now, "leaving") {
		n.Errorf("clients with affinity reach %q", now)
	}
	n.stopLoad()
	n.running = slices.DeleteFunc(n.running, func(pod *v1.Pod) bool { return pod.Name == "client" })
	n.Must(n.RunsOnly(n.lab, n.load.Pods[0]))
	n.Delete("client", 1)
}

// rules returns the lines of all that the proxy half has in the kernel, less counters and the elements of sets.
func (n node) rules() []string {
	n.Helper()
	text := n.serviceTable() + "\n" + n.On(n.lab, `set -e
		{ iptables-save; ip6tables-save; } | grep -E 'KUBE|KEELSON' | sed 's/ \[.*//'
		nft list tables | grep keelson | while read -r table; do nft --stateless --terse list $table; done
		find /sys/fs/bpf -path '*keelson*'`)
	return slices.Sorted(slices.Values(labtest.Lines(text)))
}

// assertFreshRules compares what has come of the release's rules with what is written into an empty kernel.
func (n node) assertFreshRules() {
	upgraded := n.rules()
	n.Must(n.lab.Stop(n.Ctx))
	n.On(n.lab, "nft flush ruleset && rm -rf /sys/fs/bpf/keelson*")
	n.Must(n.lab.Start(n.Ctx, n.lab.Agent()))
	n.awaitAnswer(n.Cluster.Hub.Dial, n.nodePort, "staying")
	n.Eventually("the same rules", func() error {
		diff := cmp.Diff(upgraded, n.rules())
		return labtest.Want(diff == "", "they differ (-upgraded +fresh):\n%s", diff)
	})
}
