package nftables

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// isolate moves the test's goroutine, and what it starts, to an empty network namespace.
func isolate(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("needs root, to make a network namespace")
	}
	runtime.LockOSThread() // for good, so that the thread ends with the test
	must(t, unix.Unshare(unix.CLONE_NEWNET))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func nft(t testing.TB, script string) string {
	t.Helper()
	if _, err := exec.LookPath("nft"); err != nil {
		t.Skip("needs the nft program")
	}
	cmd := exec.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(script)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("nft: %v\n%s", err, out)
	}
	return string(out)
}

func settings() service.Settings {
	return service.Settings{MasqueradeMark: 0x4000, Pods: service.PodTraffic{
		CIDRs: []netip.Prefix{netip.MustParsePrefix("10.128.0.0/9"), netip.MustParsePrefix("fd00:244::/56")},
	}}
}

// numbered returns the frontend of the ith of many Services.
func numbered(i, backends int) service.Frontend {
	f := service.Frontend{
		Address: service.Address{IP: netip.AddrFrom4([4]byte{10, 96, byte(i >> 8), byte(i)}), Port: 80, Protocol: service.TCP},
		Service: fmt.Sprintf("shop/web-%d:http", i),
	}
	for j := range backends {
		f.Backends = append(f.Backends, service.Backend{IP: netip.AddrFrom4([4]byte{10, byte(128 + j), byte(i >> 8), byte(i)}), Port: 8080})
	}
	return f
}

func many(n int) []service.Frontend {
	all := make([]service.Frontend, n)
	for i := range all {
		all[i] = numbered(i, 5)
	}
	return all
}

// varied returns frontends that need each kind of chain and set.
func varied() []service.Frontend {
	sticky, nodePort, balancer := numbered(2, 2), numbered(3, 2), numbered(4, 0)
	sticky.Affinity = time.Hour
	nodePort.IP, nodePort.Kind, nodePort.Backends[0].Hairpin = ipfamily.IPv4.Any(), service.NodePort, true
	balancer.IP, balancer.Kind, balancer.Protocol, balancer.LocalPolicy = netip.MustParseAddr("2001:db8::1"), service.LoadBalancer, service.UDP, true
	balancer.Backends = []service.Backend{{IP: netip.MustParseAddr("fd00:244::5"), Port: 53, Hairpin: true}}
	balancer.InCluster, balancer.SourceRanges = balancer.Backends, []netip.Prefix{netip.MustParsePrefix("2001:db8:1::/48")}
	large := numbered(5, 20)
	large.Kind = service.ExternalIP
	return []service.Frontend{numbered(0, 3), numbered(1, 0), sticky, nodePort, balancer, large}
}

func TestNftCanSaveAndRestoreTheTable(t *testing.T) {
	isolate(t)
	d := New(settings())
	must(t, d.Replace(t.Context(), varied()))
	before, err := d.List(t.Context())
	must(t, err)
	saved := nft(t, "list ruleset")
	t.Log(saved)
	nft(t, "flush ruleset\n"+saved)
	must(t, d.Check(t.Context()))
	after, err := d.List(t.Context())
	must(t, err)
	if len(before) != len(varied()) || fmt.Sprint(after) != fmt.Sprint(before) {
		t.Errorf("before the restore:\n%v\nafter:\n%v", before, after)
	}
}

func TestCheckNamesDamageAndReplaceRepairsIt(t *testing.T) {
	for damage, want := range map[string]string{
		"flush ruleset":                          "deleted",
		"flush table inet keelson":               "rules",
		"flush chain inet keelson output":        "chain output",
		"flush map inet keelson v4-tcp-one-of-3": "set v4-tcp-one-of-3",
		"delete element inet keelson v4-addresses { 10.96.0.1 . tcp . 80 }":    "set v4-addresses",
		"add table inet keelson { flags dormant; }":                            "dormant",
		"flush ruleset; add table inet keelson; add chain inet keelson output": "rules",
	} {
		t.Run(damage, func(t *testing.T) {
			isolate(t)
			d := New(settings())
			must(t, d.Replace(t.Context(), varied()))
			nft(t, "add table ip bystander")
			must(t, d.Check(t.Context()))
			nft(t, damage)
			if err := d.Check(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("Check says %v, want %q", err, want)
			}
			must(t, d.Replace(t.Context(), varied()))
			must(t, d.Check(t.Context()))
		})
	}
}

func TestRemoveStockKeepsOtherTables(t *testing.T) {
	isolate(t)
	nft(t, "add table ip kube-proxy; add table ip6 kube-proxy; add table inet firewall")
	d := New(settings())
	must(t, d.Replace(t.Context(), varied()))
	must(t, d.RemoveStock(t.Context()))
	if got, want := nft(t, "list tables"), "table inet firewall\ntable inet keelson\n"; got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestSupportedLeavesNothing(t *testing.T) {
	isolate(t)
	must(t, Supported(t.Context()))
	if got := nft(t, "list ruleset"); got != "" {
		t.Errorf("it left\n%s", got)
	}
}

func TestElementsThatNeedSeveralMessagesAllArrive(t *testing.T) {
	isolate(t)
	d, all := New(settings()), many(1000)
	must(t, d.Replace(t.Context(), all))
	must(t, d.Check(t.Context()))
	listed, err := d.List(t.Context())
	must(t, err)
	if len(listed) != len(all) {
		t.Fatalf("%d of %d frontends are listed", len(listed), len(all))
	}
	for i, l := range listed {
		if l.Address != all[i].Address || l.Service != all[i].Service || len(l.Backends) != 5 || l.Backends[4] != all[i].Backends[4].AddrPort() {
			t.Fatalf("got %v, want %v", l, all[i])
		}
	}
}

func TestOneMissingElementAmongManyIsNoticed(t *testing.T) {
	isolate(t)
	d := New(settings())
	must(t, d.Replace(t.Context(), many(3000)))
	must(t, d.Check(t.Context()))
	nft(t, "delete element inet keelson v4-addresses { 10.96.7.1 . tcp . 80 }")
	if err := d.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "v4-addresses") {
		t.Errorf("Check says %v, want it to name the map", err)
	}
}

func TestTheTableGrowsWithAddressesPlusEndpoints(t *testing.T) {
	isolate(t)
	const addresses, endpoints, ranges = 20, 100, 50
	all := []service.Frontend{numbered(0, endpoints)}
	for i := range byte(addresses) {
		f := all[0]
		f.Kind, f.IP = service.LoadBalancer, netip.AddrFrom4([4]byte{192, 0, 2, i})
		for j := range byte(ranges) {
			f.SourceRanges = append(f.SourceRanges, netip.PrefixFrom(netip.AddrFrom4([4]byte{172, 16, j, 0}), 24))
		}
		f.SourceRanges = append(f.SourceRanges, netip.PrefixFrom(f.IP, 32))
		all = append(all, f)
	}
	must(t, New(settings()).Replace(t.Context(), all))
	table := nft(t, "list ruleset")
	if got := strings.Count(table, " . 8080"); got != 2*endpoints {
		t.Errorf("the table has %d backends, want one list for the cluster IP and one for all other addresses", got)
	}
	if got := strings.Count(table, "172.16."); got != ranges {
		t.Errorf("the table has %d source ranges, want %d", got, ranges)
	}
}

func TestTheTableIsReadBackOnlyAfterAForeignChange(t *testing.T) {
	isolate(t)
	d := New(settings())
	must(t, d.Replace(t.Context(), varied()))
	must(t, d.Check(t.Context()))
	// A Check that read the table would fail under this context.
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	must(t, d.Update(t.Context(), []service.Frontend{numbered(0, 4)}, nil))
	nft(t, "add table ip keelson; add table inet bystander")
	must(t, d.Update(t.Context(), []service.Frontend{numbered(0, 4)}, nil))
	must(t, d.Check(ended))
	must(t, d.Update(t.Context(), []service.Frontend{numbered(0, 2)}, nil))
	nft(t, "insert rule inet keelson services accept")
	if err := d.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "chain services") {
		t.Errorf("Check says %v, want it to name the chain", err)
	}
}

func TestATableThatNoPacketReachesListsNothing(t *testing.T) {
	for _, damage := range []string{"add table inet keelson { flags dormant; }", "flush chain inet keelson prerouting"} {
		t.Run(damage, func(t *testing.T) {
			isolate(t)
			d := New(settings())
			must(t, d.Replace(t.Context(), varied()))
			nft(t, damage)
			if listed, err := d.List(t.Context()); len(listed) > 0 || err != nil {
				t.Errorf("got %v, %v", listed, err)
			}
		})
	}
}
