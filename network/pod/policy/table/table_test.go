package table

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/ipfamily"
	"keelson/internal/networkpolicy"
	"keelson/internal/nfnl"
	"keelson/network/pod/policy/compiler"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/ipvs"
	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A node has a compiler and a table on the test's network.
type node struct {
	t *testing.T
	*dataplanetest.Network
	compiler *compiler.Compiler
	table    *Table
}

func newNode(t *testing.T, network *dataplanetest.Network) *node {
	n := &node{t, network, compiler.New(), &Table{}}
	t.Cleanup(n.table.Close)
	return n
}

// withPods gives each host a pod in the namespace "shop", with its name as the label "app".
func withPods(t *testing.T) *node {
	n := newNode(t, dataplanetest.NewNetwork(t))
	for _, host := range []*dataplanetest.Host{n.Client, n.A, n.B, n.Remote} {
		n.setPod(host, "shop", &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Labels: map[string]string{"app": host.Name}},
			Spec:       v1.PodSpec{Containers: []v1.Container{{Ports: []v1.ContainerPort{{Name: "http", ContainerPort: dataplanetest.Port}}}}},
		})
	}
	return n
}

func (n *node) isLocal(host *dataplanetest.Host) bool {
	return host == n.Client || host == n.A || host == n.B
}

func (n *node) setPod(host *dataplanetest.Host, namespace string, object *v1.Pod) {
	var pod *compiler.Pod
	if object != nil {
		pod = compiler.NewPod(object, []string{host.IP(ipfamily.IPv4).String(), host.IP(ipfamily.IPv6).String()})
	}
	if n.isLocal(host) {
		n.compiler.SetLocalPod(namespace, host.Name, pod)
	} else {
		n.compiler.SetRemotePod(namespace, host.Name, pod)
	}
}

func (n *node) apply(name, spec string) {
	object := &networkpolicy.Policy{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}}
	must(n.t, yaml.UnmarshalStrict([]byte(spec), &object.Spec))
	n.compiler.SetPolicy("shop", name, compiler.NewPolicy(object))
	n.sync()
}

func (n *node) sync() (released []netip.Addr) {
	n.t.Helper()
	if n.table.Intact() {
		change := n.compiler.Changes()
		must(n.t, n.table.Update(n.t.Context(), change))
		return change.Released
	}
	n.compiler.Reset()
	released, err := n.table.Replace(n.t.Context(), n.compiler.Changes())
	must(n.t, err)
	return released
}

func at(host *dataplanetest.Host, family ipfamily.Family, protocol service.Protocol) service.Address {
	return service.Address{IP: host.IP(family), Port: dataplanetest.Port, Protocol: protocol}
}

const denyAll = `{policyTypes: [Ingress, Egress]}`

func TestPoliciesSeeTheBackendOfAService(t *testing.T) {
	for mode, dataplane := range map[string]service.Dataplane{
		"iptables": iptables.New(dataplanetest.Settings()), "nftables": nftables.New(dataplanetest.Settings()), "ipvs": ipvs.New(dataplanetest.Settings()),
	} {
		t.Run(mode, func(t *testing.T) {
			if !dataplanetest.InNode(t) {
				return
			}
			if mode == "ipvs" {
				if err := ipvs.Supported(t.Context()); err != nil {
					t.Skipf("%v; make test-vm runs this test", err)
				}
			}
			n := withPods(t)
			// The Service's port differs from its backend's.
			vip := func(host *dataplanetest.Host, family ipfamily.Family) service.Address {
				number := slices.Index([]*dataplanetest.Host{nil, n.Client, n.A, n.B, n.Remote, n.Node}, host)
				return service.Address{IP: dataplanetest.IP(family, dataplanetest.ServiceSubnet, byte(number)), Port: 80, Protocol: service.TCP}
			}
			var frontends []service.Frontend
			for _, family := range n.Families {
				for _, host := range []*dataplanetest.Host{n.Client, n.A, n.B, n.Remote, n.Node} {
					frontends = append(frontends, service.Frontend{Address: vip(host, family), Service: "shop/" + host.Name, Backends: []service.Backend{host.Backend(family)}})
				}
			}
			must(t, dataplane.Replace(t.Context(), frontends))
			n.apply("client", `{podSelector: {matchLabels: {app: client}}, policyTypes: [Ingress, Egress], egress: [{
  to: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [a, remote]}]}}], ports: [{port: http}]}]}`)
			n.apply("a", `{podSelector: {matchLabels: {app: a}}, policyTypes: [Ingress], ingress: [{ports: [{port: 8080}],
  from: [{podSelector: {matchLabels: {app: client}}}, {ipBlock: {cidr: 10.100.0.2/32}}, {ipBlock: {cidr: "fd64::2/128"}}]}]}`)
			for _, family := range n.Families {
				n.Client.Reaches(t, vip(n.A, family), n.A)
				n.Client.Reaches(t, vip(n.Remote, family), n.Remote)
				n.Client.IsIgnored(t, vip(n.B, family))
				n.Client.IsIgnored(t, vip(n.Node, family))
				n.B.Reaches(t, vip(n.Node, family), n.Node)
				n.B.IsIgnored(t, vip(n.A, family))
				n.Remote.IsIgnored(t, vip(n.A, family))
				// A pod reaches itself, and its node reaches it.
				n.Client.Reaches(t, vip(n.Client, family), n.Client)
				n.Node.Reaches(t, vip(n.Client, family), n.Client)
				// Masquerade does not make a client the node.
				n.Outside.ReachesMasqueraded(t, vip(n.A, family), n.A)
				n.Outside2.IsIgnored(t, vip(n.A, family))
			}
		})
	}
}

func TestAnAddressThatChangesHandsKeepsNoConnection(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	n := withPods(t)
	n.apply("other", `{podSelector: {matchLabels: {app: none}}, policyTypes: [Ingress]}`)
	var connections []net.Conn
	addresses := map[netip.Addr]bool{}
	for _, family := range n.Families {
		for _, pair := range [][2]*dataplanetest.Host{{n.Client, n.A}, {n.Remote, n.A}, {n.A, n.Remote}} {
			conn, err := pair[0].Dial(at(pair[1], family, service.UDP), dataplanetest.Timeout)
			must(t, err)
			connections = append(connections, conn)
		}
		addresses[n.A.IP(family)] = true
	}
	expect := func(when string, pass bool) {
		t.Helper()
		timeout := 50 * time.Millisecond
		if pass {
			timeout = dataplanetest.Timeout
		}
		for _, conn := range connections {
			if _, err := dataplanetest.Exchange(conn, timeout); (err == nil) != pass {
				t.Errorf("%s, from %s to %s: %v", when, conn.LocalAddr(), conn.RemoteAddr(), err)
			}
		}
	}
	expect("at first", true)
	n.apply("all", denyAll)
	expect("under a later policy", true)

	// As a process that has not read the policies closes it.
	must(t, new(Table).CloseAddresses(t.Context(), []netip.Addr{n.A.IP(ipfamily.IPv4), n.A.IP(ipfamily.IPv6), n.Outside.IP(ipfamily.IPv4)}))
	expect("while the address is closed", false)
	n.Node.Reaches(t, at(n.A, ipfamily.IPv4, service.TCP), n.A)

	must(t, nfnl.DeleteFlows(t.Context(), addresses))
	n.sync()
	expect("once it is open again", false)
}

func TestNeighboursAreFoundUnderDenyAllAndLinkLocalAddressesAreClosed(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	n := withPods(t)
	if len(n.Families) < 2 {
		t.Skip("needs IPv6")
	}
	var listener net.Listener
	var err error
	n.A.Do(func() {
		dataplanetest.Run(t, "", "ip", "address", "add", "fe80::a/64", "dev", "eth0", "nodad")
		listener, err = net.Listen("tcp6", "[::]:9")
	})
	must(t, err)
	defer func() { _ = listener.Close() }()
	dial := func(timeout time.Duration) (err error) {
		n.Client.Do(func() {
			link, _ := net.InterfaceByName("eth0")
			var conn net.Conn
			if conn, err = net.DialTimeout("tcp6", "[fe80::a%"+strconv.Itoa(link.Index)+"]:9", timeout); err == nil {
				_ = conn.Close()
			}
		})
		return err
	}
	must(t, dial(dataplanetest.Timeout))

	n.apply("all", denyAll)
	n.apply("web", `{policyTypes: [Ingress, Egress], ingress: [{ports: [{port: 8080}]}], egress: [{ports: [{port: 8080}]}]}`)
	for _, host := range []*dataplanetest.Host{n.Node, n.Client, n.A} {
		host.Do(func() { dataplanetest.Run(t, "", "ip", "-6", "neighbour", "flush", "all") })
	}
	n.Client.Reaches(t, at(n.A, ipfamily.IPv6, service.TCP), n.A)
	n.Client.Reaches(t, at(n.Remote, ipfamily.IPv6, service.TCP), n.Remote)
	if dial(100*time.Millisecond) == nil {
		t.Error("a link-local address bypasses the policy")
	}
}

func TestAChangeByAnotherProgramIsNoticedAndRepaired(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	n := withPods(t)
	notified := make(chan struct{}, 1)
	n.table.OnTransaction = func() {
		select {
		case notified <- struct{}{}:
		default:
		}
	}
	n.apply("a", `{podSelector: {matchLabels: {app: a}}, policyTypes: [Ingress], ingress: [{ports: [{port: http}, {port: 1, endPort: 9}],
  from: [{podSelector: {matchLabels: {app: remote}}}, {ipBlock: {cidr: 128.0.0.0/1, except: [192.0.2.0/24]}}]}]}`)
	nft := func(input string) string { return dataplanetest.Run(t, input, "nft", "-f", "-") }
	if nft("add table inet other"); !n.table.Intact() {
		t.Error("another table counts as a change")
	}
	saved := nft("list table inet " + Name)
	for _, damage := range []string{
		"flush ruleset", "flush table inet " + Name, "flush set inet " + Name + " v4-pods", "add table inet " + Name + " { flags dormant; }",
		"insert rule inet " + Name + " forward-ingress accept", "flush ruleset\n" + saved,
	} {
		select {
		case <-notified:
		default:
		}
		nft(damage)
		select {
		case <-notified:
		case <-time.After(dataplanetest.Timeout):
			t.Fatalf("%.40q was not announced", damage)
		}
		if n.table.Intact() {
			t.Errorf("%.40q was not noticed", damage)
		}
		n.sync()
		n.Remote.Reaches(t, at(n.A, ipfamily.IPv4, service.TCP), n.A)
		n.Client.IsIgnored(t, at(n.A, ipfamily.IPv4, service.TCP))
	}

	// As at a restart, after the peer has gone.
	dropped := Dropped(t.Context())["ingress"]
	n.table.Close()
	n.setPod(n.Remote, "shop", nil)
	if released := n.sync(); !slices.Contains(released, n.Remote.IP(ipfamily.IPv4)) {
		t.Errorf("the released addresses are %v", released)
	}
	if now := Dropped(t.Context())["ingress"]; dropped == 0 || now < dropped {
		t.Errorf("the counter went from %d to %d", dropped, now)
	}
	must(t, n.table.Remove(t.Context()))
	if tables := nft("list tables"); strings.Contains(tables, Name) {
		t.Errorf("the tables are %s", tables)
	}
}
