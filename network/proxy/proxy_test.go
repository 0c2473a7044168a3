package proxy

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"keelson/internal/ipfamily"
	"keelson/internal/kube"
	"keelson/internal/version"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/service"
)

const (
	kubeconfig = `{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c}}],
  clusters: [{name: c, cluster: {server: "http://127.0.0.1:6443"}}]}`
	// The conntrack limit is the whole machine's, so a test must leave it alone.
	proxyConfig = `{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration,
  clusterCIDR: 10.0.0.0/14, conntrack: {maxPerCore: 0}}`
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func captureLog(t *testing.T) *logBuffer {
	log, before := &logBuffer{}, slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() {
		if slog.SetDefault(before); t.Failed() {
			t.Log(log)
		}
	})
	return log
}

// eventually waits until what observe returns contains want.
func eventually(t *testing.T, want string, observe func() string) {
	t.Helper()
	for deadline := time.Now().Add(3 * dataplanetest.Timeout); ; time.Sleep(20 * time.Millisecond) {
		if got := observe(); strings.Contains(got, want) {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("got %q, want %q in it", got, want)
		}
	}
}

func get(url string) func() string {
	return func() string {
		client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: dataplanetest.Timeout}
		response, err := client.Get("http://" + url)
		if err != nil {
			return err.Error()
		}
		defer func() { _ = response.Body.Close() }()
		body, err := io.ReadAll(response.Body)
		return fmt.Sprint(response.Status, " ", string(body), err)
	}
}

// listRules returns a line for each frontend in the kernel.
func listRules(t *testing.T) string {
	listings, err := List(t.Context())
	must(t, err)
	var text strings.Builder
	for _, l := range listings {
		fmt.Fprintln(&text, l.Service, l.Address, l.Mode, l.Backends)
	}
	return cmp.Or(text.String(), "no frontends")
}

func webService() *v1.Service {
	return &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}, Spec: v1.ServiceSpec{
		Type: v1.ServiceTypeLoadBalancer, ClusterIP: "10.200.0.1",
		ExternalTrafficPolicy: v1.ServiceExternalTrafficPolicyLocal, HealthCheckNodePort: 31000,
		Ports: []v1.ServicePort{{Name: "http", Port: 80, NodePort: 30080}, {Name: "dns", Protocol: v1.ProtocolUDP, Port: 53}},
	}}
}

func webSlice(node string, ip netip.Addr) *discoveryv1.EndpointSlice {
	port := new(int32(dataplanetest.Port))
	return &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: "shop", Name: "web-1", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: new("http"), Port: port}, {Name: new("dns"), Protocol: new(v1.ProtocolUDP), Port: port}},
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{ip.String()}, NodeName: &node}},
	}
}

func testNode(taints ...v1.Taint) *v1.Node {
	return &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "here"}, Spec: v1.NodeSpec{Taints: taints},
		Status: v1.NodeStatus{Addresses: []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: "10.100.0.1"}}},
	}
}

func TestAProxyFromStartToCleanup(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	dataplanetest.Run(t, "", "iptables", "--version")
	n, log, api := dataplanetest.NewNetwork(t), captureLog(t), &fakeAPI{changed: make(chan struct{})}
	web := service.Address{IP: netip.MustParseAddr("10.200.0.1"), Port: 80, Protocol: service.TCP}
	listed := func() string { return listRules(t) }
	api.send("ADDED", "nodes", testNode())
	api.send("ADDED", "services", webService())
	api.send("ADDED", "endpointslices", webSlice("here", n.A.IP(ipfamily.IPv4)))

	t.Log("It waits for its port, the API server and its rights, and says so")
	held, err := net.Listen("tcp", ":10256")
	must(t, err)
	proxy, err := New(Options{ConfigFile: writeFile(t, proxyConfig), Connection: connection(t, kubeconfig), NodeName: "here", Release: version.NewCurrent(version.Oldest)})
	must(t, err)
	proxy.checkpointFile = filepath.Join(t.TempDir(), "answers")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	stopped := make(chan error, 1)
	go func() { stopped <- proxy.Run(ctx) }()
	eventually(t, "waits for its health port", log.String)
	must(t, held.Close())
	eventually(t, "waits for the API server", log.String)
	api.forbid("endpointslices")
	listener, err := net.Listen("tcp", "127.0.0.1:6443")
	must(t, err)
	go func() { _ = http.Serve(listener, api) }()
	eventually(t, "may not list and watch endpointslices", log.String)
	eventually(t, "503", get("127.0.0.1:10256/healthz"))
	if rules := dataplanetest.Run(t, "", "iptables-save"); strings.Contains(rules, "KUBE") {
		t.Errorf("there are rules before the slices are known:\n%s", rules)
	}
	api.forbid("")
	select {
	case <-proxy.Synced():
	case <-time.After(3 * dataplanetest.Timeout):
		t.Fatal("no first sync")
	}
	if lines := strings.Count(log.String(), "waits for the API server"); lines != 1 {
		t.Errorf("the wait for the API server took %d lines", lines)
	}

	t.Log("It serves")
	n.Client.Reaches(t, web, n.A)
	n.Outside.ReachesAsItself(t, service.Address{IP: ipfamily.IPv4.Any(), Port: 30080, Protocol: service.TCP}, n.A)
	eventually(t, "200 OK", get("127.0.0.1:10256/healthz"))
	eventually(t, "200 OK", get("10.100.0.1:31000/healthz"))
	eventually(t, "200 OK iptables", get("127.0.0.1:10249/proxyMode"))
	eventually(t, `kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"} 1`, get("127.0.0.1:10249/metrics"))
	eventually(t, `rest_client_requests_total{code="403",host="127.0.0.1:6443",method="GET"}`, get("127.0.0.1:10249/metrics"))
	eventually(t, `major="1",minor="34"`, get("127.0.0.1:10249/metrics"))
	eventually(t, "Starting", api.posts)
	eventually(t, `"clusterCIDR":"10.0.0.0/14"`, get("127.0.0.1:10249/configz"))
	_, err = n.Node.Request(service.Address{IP: netip.MustParseAddr("127.0.0.1"), Port: 30080, Protocol: service.TCP}, dataplanetest.Timeout)
	must(t, err)
	for _, metric := range []string{
		"iptables_localhost_nodeports_accepted_packets_total 1\n", "iptables_ct_state_invalid_dropped_packets_total 0\n",
		`sync_proxy_rules_iptables_total{ip_family="IPv4",table="nat"}`, `sync_proxy_rules_iptables_last{ip_family="IPv4",table="filter"}`,
	} {
		eventually(t, "\nkubeproxy_"+metric, get("127.0.0.1:10249/metrics"))
	}
	eventually(t, "shop/web:http 0.0.0.0:30080/tcp iptables [10.1.0.3:8080]", listed)
	eventually(t, "10.200.0.1:53/udp iptables [10.1.0.3:8080]", listed)
	eventually(t, "3600", func() string {
		return dataplanetest.Run(t, "", "cat", "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait")
	})

	t.Log("It follows a change, also for a UDP client that keeps its port")
	flow, err := n.Client.Dial(service.Address{IP: web.IP, Port: 53, Protocol: service.UDP}, dataplanetest.Timeout)
	must(t, err)
	answer := func() string { return fmt.Sprint(dataplanetest.Exchange(flow, time.Second)) }
	eventually(t, "{a ", answer)
	api.send("MODIFIED", "endpointslices", webSlice("there", n.Remote.IP(ipfamily.IPv4)))
	eventually(t, "{remote ", answer)
	n.Client.Reaches(t, web, n.Remote)
	eventually(t, `"localEndpoints": 0`, get("10.100.0.1:31000/healthz"))
	eventually(t, `no_local_endpoints_total{ip_family="IPv4",traffic_policy="external"} 1`, get("127.0.0.1:10249/metrics"))

	t.Log("It restores flushed rules")
	dataplanetest.Run(t, "", "iptables", "-w", "-t", "nat", "-F")
	eventually(t, "10.200.0.1:80/tcp iptables [10.2.0.2:8080]", listed)
	n.Client.Reaches(t, web, n.Remote)

	t.Log("It drains a node that is going, and stays alive")
	api.send("MODIFIED", "nodes", testNode(v1.Taint{Key: taintToBeDeleted}))
	eventually(t, "503", get("127.0.0.1:10256/healthz"))
	eventually(t, "200 OK", get("127.0.0.1:10256/livez"))

	t.Log("It rejects once the slice is gone")
	api.send("DELETED", "endpointslices", webSlice("there", n.Remote.IP(ipfamily.IPv4)))
	eventually(t, "10.200.0.1:80/tcp iptables []", listed)
	n.Client.IsRefused(t, web)
	api.send("ADDED", "endpointslices", webSlice("here", n.B.IP(ipfamily.IPv4)))
	eventually(t, "{b ", answer)

	t.Log("Its rules outlive it, until they are cleaned up")
	stop()
	must(t, <-stopped)
	n.Client.Reaches(t, web, n.B)
	must(t, RemoveRules(t.Context()))
	n.Client.IsNotServed(t, web)
	eventually(t, "no frontends", listed)
}

func TestInvalidPacketsPassOnANodeThatWasMadeLiberalByHand(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	dataplanetest.Run(t, "", "iptables", "--version")
	if err := os.WriteFile("/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal", []byte("1"), 0); err != nil {
		t.Skipf("needs conntrack: %v", err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:6443")
	must(t, err)
	go func() { _ = http.Serve(listener, &fakeAPI{changed: make(chan struct{})}) }()
	proxy, err := New(Options{ConfigFile: writeFile(t, proxyConfig), Connection: connection(t, kubeconfig), NodeName: "here"})
	must(t, err)
	proxy.checkpointFile = filepath.Join(t.TempDir(), "answers")
	go func() { _ = proxy.Run(t.Context()) }()
	rules := func() string { return dataplanetest.Run(t, "", "iptables-save") }
	eventually(t, "-A KUBE-FORWARD", rules)
	if text := rules(); strings.Contains(text, "INVALID") {
		t.Errorf("invalid packets are dropped:\n%s", text)
	}
}

func TestABusyLockAtTheStartIsWaitedOut(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	dataplanetest.Run(t, "", "iptables", "--version")
	folder := t.TempDir()
	must(t, os.WriteFile(filepath.Join(folder, "iptables"), []byte("#!/bin/sh\nrm \"$0\"\nexit 4\n"), 0o755))
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
	_, err := chooseMode(t.Context(), "iptables")
	must(t, err)
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	for want, options := range map[string]Options{
		`proxy mode "userspace" is not available`: {Mode: "userspace"},
		"read the proxy configuration":            {ConfigFile: missing},
		"read the kubeconfig":                     {ConfigFile: writeFile(t, strings.Replace(proxyConfig, "clusterCIDR", "clientConnection: {kubeconfig: "+missing+"}, clusterCIDR", 1))},
		"current-context":                         {ConfigFile: writeFile(t, strings.Replace(proxyConfig, "clusterCIDR", "clientConnection: {kubeconfig: "+writeFile(t, "{}")+"}, clusterCIDR", 1))},
	} {
		if _, err := New(options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q in it", err, want)
		}
	}
}

// connection stands for the kubelet half's.
func connection(t *testing.T, kubeconfig string) func() *rest.Config {
	config, err := kube.LoadConfig(writeFile(t, kubeconfig))
	must(t, err)
	return func() *rest.Config { return config }
}
