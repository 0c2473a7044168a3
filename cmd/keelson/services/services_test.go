package services

import (
	"net/netip"
	"strings"
	"testing"

	"keelson/network/proxy"
	"keelson/network/proxy/service"
)

func TestListingsArePrintedAsATableOrAsJSON(t *testing.T) {
	clusterIP, backends := netip.MustParseAddr("10.200.0.1"), []netip.AddrPort{netip.MustParseAddrPort("10.1.0.3:8080")}
	var listings []proxy.Listing
	for _, l := range []service.Listing{
		{Address: service.Address{IP: netip.IPv4Unspecified(), Port: 30080, Protocol: service.TCP}, Service: "shop/web:http", Backends: backends},
		{Address: service.Address{IP: clusterIP, Port: 53, Protocol: service.UDP}, Service: "shop/web:dns", Backends: backends},
		{Address: service.Address{IP: clusterIP, Port: 80, Protocol: service.TCP}},
	} {
		listings = append(listings, proxy.Listing{Listing: l, Mode: "iptables"})
	}
	for _, test := range []struct {
		format   string
		listings []proxy.Listing
		want     string
	}{
		{"table", listings, "shop/web:http node(IPv4):30080/TCP iptables 10.1.0.3:8080"},
		{"table", listings, "BACKENDS - 10.200.0.1:80/TCP iptables <none> shop/web:dns"},
		{"json", listings, `"address": "10.200.0.1:53", "protocol": "UDP", "mode": "iptables", "backends": [ "10.1.0.3:8080" ]`},
		{"json", nil, "[]"},
	} {
		var out strings.Builder
		err := write(&out, test.format, test.listings)
		if got := strings.Join(strings.Fields(out.String()), " "); err != nil || !strings.Contains(got, test.want) {
			t.Errorf("got %v and %q, want %q in it", err, got, test.want)
		}
	}
}
