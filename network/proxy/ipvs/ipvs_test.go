package ipvs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/service"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func inNode(t *testing.T) bool {
	t.Helper()
	if _, err := newClient(); err != nil {
		t.Skipf("%v; make test-vm runs this test", err)
	}
	return dataplanetest.InNode(t)
}

// run runs a command whose words hold no spaces.
func run(t *testing.T, command string) string {
	t.Helper()
	words := strings.Fields(command)
	return dataplanetest.Run(t, "", words[0], words[1:]...)
}

func addNodeAddresses(t *testing.T) {
	run(t, "ip link add eth0 type dummy")
	run(t, "ip address add 192.0.2.1/24 dev eth0")
	run(t, "ip address add 2001:db8::1/64 dev eth0")
}

func suite() dataplanetest.Suite {
	return dataplanetest.Suite{
		Open:  func(s service.Settings) service.Dataplane { return New(s) },
		Flush: func(t *testing.T) { run(t, "ipvsadm --clear") },
		Dump: func(t *testing.T) string {
			lines := strings.Split(run(t, "ipvsadm --save -n"), "\n")
			for line := range strings.Lines(run(t, "ip -o address show dev "+linkName)) {
				lines = append(lines, strings.Fields(line)[3])
			}
			slices.Sort(lines)
			return strings.Join(lines, "\n")
		},
	}
}

func TestBehaviour(t *testing.T) {
	if inNode(t) {
		suite().Behaviour(t)
	}
}

func TestUpdatesEqualReplace(t *testing.T) {
	if inNode(t) {
		addNodeAddresses(t)
		suite().Property(t)
	}
}

func web(kind service.Kind, address string) service.Frontend {
	at := netip.MustParseAddrPort(address)
	return service.Frontend{
		Address: service.Address{IP: at.Addr(), Port: at.Port(), Protocol: service.TCP}, Kind: kind, Service: "shop/web",
		Backends: []service.Backend{{IP: netip.MustParseAddr("10.1.0.3"), Port: 8080}},
	}
}

func wantIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		part, absent := strings.CutPrefix(part, "!")
		if strings.Contains(text, part) == absent {
			t.Errorf("%q should be absent: %t, in\n%s", part, absent, text)
		}
	}
}

func TestIPVSChoosesTheBackend(t *testing.T) {
	if !inNode(t) {
		return
	}
	n := dataplanetest.NewNetwork(t)
	f := web(service.ClusterIP, "10.200.0.1:80")
	f.Backends = []service.Backend{n.A.Backend(ipfamily.IPv4), n.B.Backend(ipfamily.IPv4)}
	balancer := web(service.LoadBalancer, "10.200.0.2:80")
	must(t, New(dataplanetest.Settings()).Replace(t.Context(), []service.Frontend{f, balancer}))
	var last string
	for range 10 {
		reply, err := n.Client.Request(f.Address, dataplanetest.Timeout)
		if must(t, err); reply.Server == last {
			t.Fatalf("round robin chose %s twice running", last)
		}
		last = reply.Server
	}
	wantIn(t, run(t, "ipvsadm -Lnc"), "10.200.0.1:80")

	// The node holds the address, which must not expose its own ports there.
	listener, err := net.Listen("tcp", ":9000")
	must(t, err)
	defer func() { _ = listener.Close() }()
	balancer.Port = 9000
	n.Outside.IsRefused(t, balancer.Address)
}

func TestSettingsReachTheKernel(t *testing.T) {
	if !inNode(t) {
		return
	}
	run(t, "ipvsadm -A -t 198.51.100.1:443")
	run(t, "ipvsadm -A -t 203.0.113.1:443")
	settings, all := dataplanetest.Settings(), []service.Frontend{web(service.ClusterIP, "10.96.0.1:80")}
	settings.IPVS = service.IPVSSettings{StrictARP: true, TCPTimeout: time.Hour, ExcludeCIDRs: []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}}
	for _, scheduler := range []string{"lc", "sh", "mh"} {
		settings.IPVS.Scheduler = scheduler
		must(t, New(settings).Replace(t.Context(), all))
		wantIn(t, run(t, "ipvsadm --save -n"), "10.96.0.1:80 -s "+scheduler, "198.51.100.1", "!203.0.113.1")
	}
	wantIn(t, run(t, "ipvsadm -L --timeout"), "3600 120 300")
	announce, err := os.ReadFile("/proc/sys/net/ipv4/conf/all/arp_announce")
	must(t, err)
	wantIn(t, string(announce), "2")

	settings.IPVS.Scheduler = "nonesuch"
	if err := New(settings).Replace(t.Context(), all); !errors.Is(err, errScheduler) {
		t.Errorf("with an unknown scheduler, got %v", err)
	}
}

func TestNodePortsFollowTheNodesAddresses(t *testing.T) {
	if !inNode(t) {
		return
	}
	addNodeAddresses(t)
	d, all := New(dataplanetest.Settings()), []service.Frontend{web(service.NodePort, "0.0.0.0:30001"), web(service.ClusterIP, "10.96.0.1:80")}
	for _, change := range []string{"", "ip address add 198.51.100.1/24 dev eth0", "ip link del " + linkName} {
		if change != "" {
			if run(t, change); d.Check(t.Context()) == nil {
				t.Errorf("Check passed after %s", change)
			}
		}
		must(t, d.Replace(t.Context(), all))
		must(t, d.Check(t.Context()))
	}
	wantIn(t, run(t, "ipvsadm --save -n"), "192.0.2.1:30001", "198.51.100.1:30001", "!10.96.0.1:30001")
}

func TestRemovalKeepsForeignVirtualServers(t *testing.T) {
	if !inNode(t) {
		return
	}
	addNodeAddresses(t)
	const other = "192.0.2.1:6443"
	stock := func() {
		for _, command := range []string{"ipvsadm --clear", "ipvsadm -A -t 10.96.0.9:80", "ipvsadm -A -u 192.0.2.1:30009", "ipvsadm -A -t " + other} {
			run(t, command)
		}
		run(t, "ipset create KUBE-NODE-PORT-UDP bitmap:port range 0-65535")
		run(t, "ipset add KUBE-NODE-PORT-UDP 30009")
	}
	run(t, "ip link add "+linkName+" type dummy")
	run(t, "ip address add 10.96.0.9/32 dev "+linkName)
	stock()
	d := New(dataplanetest.Settings())
	must(t, d.Cleanup(t.Context()))
	wantIn(t, run(t, "ipvsadm --save -n"), "10.96.0.9", "30009", other)
	must(t, d.RemoveStock(t.Context()))
	wantIn(t, run(t, "ipvsadm --save -n")+run(t, "ip link"), "!10.96.0.9", "!30009", "!"+linkName, other)

	all := []service.Frontend{web(service.NodePort, "0.0.0.0:30001"), web(service.ClusterIP, "10.96.0.1:80")}
	must(t, d.Replace(t.Context(), all))
	run(t, "ipvsadm -A -t "+other)
	must(t, d.Cleanup(t.Context()))
	wantIn(t, run(t, "ipvsadm --save -n")+run(t, "ip link")+run(t, "nft list tables"), "!10.96.0.1", "!30001", "!"+linkName, "!keelson", other)

	// Going back to kube-proxy, which carries on with the link.
	must(t, d.Replace(t.Context(), all))
	stock()
	must(t, d.Cleanup(t.Context()))
	wantIn(t, run(t, "ipvsadm --save -n")+run(t, "ip link")+run(t, "nft list tables"), "10.96.0.9", linkName, "!keelson")
}

func TestCheckEventuallyVisitsEveryServer(t *testing.T) {
	if !inNode(t) {
		return
	}
	var all []service.Frontend
	for i := range 2 * checkBatchSize {
		all = append(all, web(service.ClusterIP, fmt.Sprintf("10.96.0.%d:80", 1+i)))
	}
	d := New(dataplanetest.Settings())
	must(t, d.Replace(t.Context(), all))
	run(t, "ipvsadm -d -t 10.96.0.7:80 -r 10.1.0.3:8080")
	must(t, errors.Join(d.Check(t.Context()), d.Check(t.Context())))
	wantIn(t, run(t, "ipvsadm --save -n"), "-t 10.96.0.7:80 -r 10.1.0.3:8080")
	run(t, "ipvsadm -D -t 10.96.0.9:80")
	if errors.Join(d.Check(t.Context()), d.Check(t.Context())) == nil {
		t.Error("a round of checks passed without a virtual server")
	}
}
