package iptables_test

import (
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"keelson/internal/ipfamily"
	"keelson/internal/writes"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

const dropByDefault = "*filter\n:FORWARD DROP [0:0]\n:INPUT DROP [0:0]\n-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT\nCOMMIT\n"

// exposed returns a Service with a cluster IP, a NodePort and a health check port, on which it listens.
func exposed(t *testing.T) (clusterIP, nodePort, health service.Frontend) {
	clusterIP = web(1, 3)
	clusterIP.Backends[0].Hairpin = true
	nodePort = clusterIP
	nodePort.Kind, nodePort.IP, nodePort.Port = service.NodePort, ipfamily.IPv4.Any(), 30080
	health = service.Frontend{Address: service.Address{IP: ipfamily.IPv4.Any(), Port: 30081, Protocol: service.TCP}, Kind: service.HealthCheck, Service: "shop/web"}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp4", ":30081")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return clusterIP, nodePort, health
}

func connects(from *dataplanetest.Host, to service.Address, timeout time.Duration) error {
	conn, err := from.Dial(to, timeout)
	if err != nil {
		return err
	}
	return conn.Close()
}

func TestWhatPassedAClosedFirewallPassesInEveryMode(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network, settings := dataplanetest.NewNetwork(t), dataplanetest.Settings()
		clusterIP, nodePort, health := exposed(t)
		all := []service.Frontend{clusterIP, nodePort, health}
		n.restore(t, readFile(t, "testdata/kube-proxy.rules")+dropByDefault)
		network.A.Reaches(t, clusterIP.Address, network.A)
		network.Client.IsIgnored(t, clusterIP.Address)
		passes := func() {
			t.Helper()
			network.Outside.Reaches(t, nodePort.Address, network.A)
			network.A.Reaches(t, clusterIP.Address, network.A)
			must(t, connects(network.Outside, health.Address, dataplanetest.Timeout))
			network.Client.IsIgnored(t, clusterIP.Address)
			network.Outside.IsIgnored(t, service.Address{IP: network.A.IP(ipfamily.IPv4), Port: dataplanetest.Port, Protocol: service.TCP})
		}
		table := nftables.New(settings)
		toNFTables := func() {
			dataplane := iptables.WithFirewall(table, settings, false)
			must(t, dataplane.Replace(t.Context(), all))
			must(t, iptables.RemoveServices(t.Context()))
			passes()
			if left := n.dump(t); strings.Contains(left, "KUBE-SERVICES") || strings.Contains(left, "KEELSON") || strings.Contains(left, "KUBE-PROXY") {
				t.Errorf("beside nftables, iptables has:\n%s", left)
			}
		}
		network.Outside.ReachesDuring(t, []service.Address{clusterIP.Address}, func() {
			toNFTables()
			must(t, n.open(settings).Replace(t.Context(), all))
			must(t, table.Cleanup(t.Context()))
			passes()
			toNFTables()
		})
		must(t, n.open(service.Settings{}).Cleanup(t.Context()))
		if left := n.dump(t); strings.Contains(left, "KUBE-") {
			t.Errorf("Cleanup left:\n%s", left)
		}
	})
}

func TestAcceptRulesFollowTheFirewallAndThePorts(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network, settings := dataplanetest.NewNetwork(t), dataplanetest.Settings()
		_, nodePort, health := exposed(t)
		dataplane := iptables.WithFirewall(nftables.New(settings), settings, false)
		must(t, dataplane.Replace(t.Context(), []service.Frontend{nodePort}))
		if rules := n.dump(t); rules != "" {
			t.Errorf("an open firewall got:\n%s", rules)
		}
		for _, damage := range []string{dropByDefault, "*filter\n-F KUBE-FORWARD\nCOMMIT\n", "*filter\n-F\n-X\n-A FORWARD -j REJECT\nCOMMIT\n"} {
			n.restore(t, damage)
			must(t, dataplane.Check(t.Context()))
			network.Outside.Reaches(t, nodePort.Address, network.A)
		}
		must(t, dataplane.Update(t.Context(), []service.Frontend{health}, nil))
		must(t, connects(network.Outside, health.Address, dataplanetest.Timeout))
		must(t, dataplane.Update(t.Context(), nil, []service.Address{health.Address}))
		if connects(network.Outside, health.Address, 100*time.Millisecond) == nil {
			t.Error("the health check port is still open")
		}
	})
}

func TestNewAcceptRulesOverruleOnlyTheDefault(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network, settings := dataplanetest.NewNetwork(t), dataplanetest.Settings()
		_, nodePort, _ := exposed(t)
		n.restore(t, "*filter\n-A FORWARD -s 10.100.0.3 -j DROP\n-A FORWARD -j REJECT\nCOMMIT\n")
		must(t, iptables.WithFirewall(nftables.New(settings), settings, false).Replace(t.Context(), []service.Frontend{nodePort}))
		network.Outside.Reaches(t, nodePort.Address, network.A)
		network.Outside2.IsIgnored(t, nodePort.Address)
	})
}

// Under kube-proxy, IPVS serves these too, and their requests never pass the FORWARD chain.
func TestWhatGoesAroundIPVSPassesAClosedFirewall(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network, settings := dataplanetest.NewNetwork(t), dataplanetest.Settings()
		sticky, local := web(1, 3), web(2, 4)
		sticky.Affinity = time.Hour
		local.Kind, local.IP, local.Port, local.LocalPolicy, local.InCluster = service.NodePort, ipfamily.IPv4.Any(), 30080, true, local.Backends
		n.restore(t, dropByDefault)
		front := nftables.NewForIPVS(settings, []netip.Addr{network.Node.IP(ipfamily.IPv4)})
		must(t, iptables.WithFirewall(front, settings, true).Replace(t.Context(), []service.Frontend{sticky, local}))
		must(t, iptables.RemoveServices(t.Context()))
		network.Client.ReachesAsItself(t, sticky.Address, network.A)
		network.Client.ReachesAsItself(t, local.Address, network.B)

		n.restore(t, "*filter\n-I FORWARD 2 -d 10.1.0.3 -j DROP\nCOMMIT\n")
		network.Client.IsIgnored(t, sticky.Address)
	})
}

func TestAFirewallThatCannotBeWrittenIsReportedAndFailsNoSync(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		failures, settings := writes.New(), dataplanetest.Settings()
		ctx, dataplane := writes.With(t.Context(), failures), iptables.WithFirewall(nftables.New(settings), settings, true)
		broken := n.wrapRestore(t, `if [ -e "$input.fail" ]; then exit 1; fi`) + ".fail"
		must(t, os.WriteFile(broken, nil, 0o600))
		for range 2 {
			must(t, dataplane.Replace(ctx, nil))
		}
		if list := failures.List(); len(list) != 1 {
			t.Errorf("the failing writes are %v, want one", list)
		}
		must(t, os.Remove(broken))
		must(t, dataplane.Replace(ctx, nil))
		if list := failures.List(); len(list) != 0 {
			t.Errorf("%v still fails", list)
		}
	})
}

func TestAcceptRulesComeBeforeAFinalDropThatHasAComment(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network, settings := dataplanetest.NewNetwork(t), dataplanetest.Settings()
		_, nodePort, _ := exposed(t)
		for _, last := range []string{`"999 drop all" -j DROP`, `last -j REJECT`, `"it's \"all\" -j ACCEPT" -j DROP`} {
			n.restore(t, "*filter\n-F\n-X\n-A FORWARD -m comment --comment one -m iprange --src-range 10.100.0.3-10.100.0.3 -j DROP\n-A FORWARD -m comment --comment "+last+"\nCOMMIT\n")
			must(t, iptables.WithFirewall(nftables.New(settings), settings, false).Replace(t.Context(), []service.Frontend{nodePort}))
			network.Outside.Reaches(t, nodePort.Address, network.A)
			network.Outside2.IsIgnored(t, nodePort.Address)
		}
	})
}
