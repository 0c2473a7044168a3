package bridge

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// isolate gives the test a network namespace with an uplink. The thread stays locked, so it ends with the test.
func isolate(t *testing.T) {
	t.Helper()
	for _, program := range []string{"ip", "nft"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skip(err)
		}
	}
	if _, err := os.Stat("/proc/sys/net/ipv6"); err != nil {
		t.Skip("needs IPv6")
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		t.Skipf("needs root, for a network namespace: %v", err)
	}
	run(t, `ip link set lo up; ip link add eth0 mtu 1400 type veth peer name far; ip link set far up; ip link set eth0 up
		ip addr add 192.0.2.1/24 dev eth0; ip addr add 2001:db8::1/64 dev eth0 nodad`)
}

func run(t *testing.T, script string) string {
	t.Helper()
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return string(output)
}

func TestRoutesFollowTheNodesAndOthersAreLeftAlone(t *testing.T) {
	isolate(t)
	run(t, "ip route add 10.0.3.0/24 via 192.0.2.33; ip route add 10.9.0.0/16 via 192.0.2.99")
	follow := func(nodes ...[3]string) error {
		var wanted []peer
		for _, n := range nodes {
			wanted = append(wanted, peer{n[0], netip.MustParsePrefix(n[1]), netip.MustParseAddr(n[2])})
		}
		installed, err := installedRoutes()
		must(t, err)
		return setRoutes(installed, wanted)
	}
	want := func(want string) {
		t.Helper()
		if got := run(t, `{ ip route; ip -6 route; } | awk '/via/ {printf "%s %s; ", $1, $3}'`); got != want {
			t.Fatalf("got  %s\nwant %s", got, want)
		}
	}
	err := follow([3]string{"far", "10.0.4.0/24", "198.51.100.4"}, [3]string{"taken", "10.0.3.0/24", "192.0.2.3"},
		[3]string{"b", "10.0.2.0/24", "192.0.2.2"}, [3]string{"b", "fd00:2::/64", "2001:db8::2"})
	if err == nil || !strings.Contains(err.Error(), "far: 198.51.100.4 is not on a network") || !strings.Contains(err.Error(), "taken: someone else") {
		t.Errorf("got %v", err)
	}
	want("10.0.2.0/24 192.0.2.2; 10.0.3.0/24 192.0.2.33; 10.9.0.0/16 192.0.2.99; fd00:2::/64 2001:db8::2; ")
	must(t, follow([3]string{"b", "10.0.2.0/24", "192.0.2.22"}, [3]string{"b", "fd00:2::/64", "2001:db8::2"}))
	want("10.0.2.0/24 192.0.2.22; 10.0.3.0/24 192.0.2.33; 10.9.0.0/16 192.0.2.99; fd00:2::/64 2001:db8::2; ")
	must(t, follow())
	want("10.0.3.0/24 192.0.2.33; 10.9.0.0/16 192.0.2.99; ")
}

func TestOnlyWhatLeavesTheClusterIsMasqueradedAndDamageIsRepaired(t *testing.T) {
	isolate(t)
	own := prefixes("10.0.1.0/24", "fd00:1::/64")
	cluster := slices.Concat(own, prefixes("10.0.2.0/24", "10.0.8.0/22", "fd00:2::/64"))
	// Every party is an address of this namespace. A packet's source shows what was done to it.
	kept := map[string]bool{"10.0.1.6": true, "10.0.2.5": true, "10.0.9.5": true, "10.0.3.5": false, "fd00:2::5": true, "fd00:3::5": false}
	run(t, "for ip in 10.0.3.5 10.0.1.5 10.0.1.6 10.0.2.5 10.0.9.5; do ip addr add $ip dev lo; done; for n in 1 2 3; do ip addr add fd00:$n::5 dev lo nodad; done")
	var installed table
	defer installed.conn.Close()
	for _, damage := range []string{"true", "nft flush ruleset", "nft flush table inet " + tableName, "nft flush set inet " + tableName + " v4-pods-24"} {
		run(t, damage)
		must(t, installed.ensure(t.Context(), own, cluster))
		for to, want := range kept {
			from := "10.0.1.5"
			if strings.Contains(to, ":") {
				from = "fd00:1::5"
			}
			if got := sourceSeen(t, from, to); (got == from) != want {
				t.Fatalf("after %q, %s sees %s as %s:\n%s", damage, to, from, got, run(t, "nft list ruleset"))
			}
		}
	}
	run(t, "nft add table inet other")
	before, err := installed.conn.Generation()
	must(t, err)
	must(t, installed.ensure(t.Context(), own, cluster))
	if after, err := installed.conn.Generation(); err != nil || after != before {
		t.Errorf("a sound table was written again (%v)", err)
	}
}

func sourceSeen(t *testing.T, from, to string) string {
	t.Helper()
	server, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(to)})
	must(t, err)
	defer func() { _ = server.Close() }()
	client, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(from)})
	must(t, err)
	defer func() { _ = client.Close() }()
	_, err = client.WriteTo([]byte{0}, server.LocalAddr())
	must(t, err)
	must(t, server.SetReadDeadline(time.Now().Add(time.Minute)))
	_, source, err := server.ReadFromUDP(make([]byte, 1))
	must(t, err)
	return source.IP.String()
}

func TestForwardingKeepsTheUplinksAdvertisedRoutes(t *testing.T) {
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		t.Skip("needs the br_netfilter module")
	}
	isolate(t)
	link, err := new(uplink).find([]netip.Addr{netip.MustParseAddr("192.0.2.1")})
	if err != nil || link.Name != "eth0" || link.MTU != 1400 {
		t.Fatalf("the uplink is %q with MTU %d (%v)", link.Name, link.MTU, err)
	}
	const files = "ipv4/ip_forward ipv6/conf/all/forwarding bridge/bridge-nf-call-iptables bridge/bridge-nf-call-ip6tables"
	run(t, "cd /proc/sys/net; echo 0 | tee "+files+"; echo 1 >ipv6/conf/eth0/accept_ra")
	must(t, enableForwarding(t.Context(), prefixes("10.0.1.0/24", "fd00:1::/64"), link.Name))
	if got := run(t, "cd /proc/sys/net; cat "+files+" ipv6/conf/eth0/accept_ra"); got != "1\n1\n1\n1\n2\n" {
		t.Errorf("got %q", got)
	}
}
