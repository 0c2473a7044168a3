package iptables_test

import (
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

func TestStatsCountWhatTheKernelHas(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		network, settings := dataplanetest.NewNetwork(t), dataplanetest.Settings()
		settings.LocalhostNodePorts = true
		nodePort := web(1, 3)
		nodePort.Kind, nodePort.IP, nodePort.Port = service.NodePort, ipfamily.IPv4.Any(), 30080
		dataplane := iptables.New(settings)
		must(t, dataplane.Replace(t.Context(), []service.Frontend{nodePort, web(1, 3), web(2, 3)}))
		must(t, dataplane.Update(t.Context(), nil, []service.Address{web(2, 3).Address}))

		for _, ip := range []string{"127.0.0.1", "127.0.0.1", "0.0.0.0"} {
			_, err := network.Node.Request(service.Address{IP: netip.MustParseAddr(ip), Port: 30080, Protocol: service.TCP}, dataplanetest.Timeout)
			must(t, err)
		}
		network.Client.Do(func() {
			socket, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_TCP)
			must(t, err)
			defer func() { _ = unix.Close(socket) }()
			noFlags := [20]byte{1: 1, 3: 1, 12: 5 << 4}
			must(t, unix.Sendto(socket, noFlags[:], 0, &unix.SockaddrInet4{Addr: network.Remote.IP(ipfamily.IPv4).As4()}))
		})
		must(t, dataplane.Update(t.Context(), []service.Frontend{web(1, 4)}, nil))

		stats := dataplane.Stats()
		if got, err := stats.LocalhostAccepted.Read(t.Context()); got != 2 || err != nil {
			t.Errorf("%d connections on localhost, %v; want 2", got, err)
		}
		if got, err := stats.InvalidDropped.Read(t.Context()); got != 1 || err != nil {
			t.Errorf("%d invalid packets, %v; want 1", got, err)
		}
		rules := 0
		for line := range strings.Lines(n.dump(t)) {
			if words := strings.Fields(line); len(words) > 3 && strings.HasPrefix(line, "IPv4 nat K") {
				rules++
			}
		}
		if nat := stats.Tables[0]; nat.Name != "nat" || nat.Total != rules || nat.Last == 0 || nat.Last >= rules/2 {
			t.Errorf("got %+v, want %d rules, few of them from the last sync", nat, rules)
		}
	})
}
