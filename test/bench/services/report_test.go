package main

import (
	"net"
	"net/netip"
	"testing"
	"time"
)

func TestVerdictClaimsNoMoreThanWasMeasured(t *testing.T) {
	for _, c := range []struct {
		ours, base  figure
		ratio, mark string
	}{
		{figure{value: 1}, figure{value: 2}, "0.500×", "met"},
		{figure{value: 3}, figure{value: 4}, "0.750×", "MISSED"},
		{figure{value: 1}, figure{4, true}, "< 0.250×", "met"},
		{figure{value: 3}, figure{4, true}, "< 0.750×", "unknown"},
		{figure{1, true}, figure{value: 4}, "-", "not measured"},
		{figure{}, figure{value: 4}, "-", "not measured"},
		{figure{value: 1}, figure{}, "-", "not measured"},
	} {
		if ratio, _, mark := rate(c.ours, c.base, 0.5); ratio != c.ratio || mark != c.mark {
			t.Errorf("%v against %v gives %q, %q; want %q, %q", c.ours, c.base, ratio, mark, c.ratio, c.mark)
		}
	}
}

func TestTheBetterStockModeIsTheBase(t *testing.T) {
	all := map[proxy]result{"ebpf": {change: 1}, "stock-iptables": {change: 3}, "stock-nftables": {change: 2}}
	if best, whose := bestStock(all, func(r result) figure { return figure{value: float64(r.change)} }); best.value != 2 || whose != "stock-nftables" {
		t.Errorf("the base is %v of %s, want 2 of stock-nftables", best, whose)
	}
}

func TestNoTwoSetsOfEndpointsShareAnAddress(t *testing.T) {
	seen, within := map[netip.Addr]bool{}, netip.MustParsePrefix(backendRange)
	for number := range mostServices {
		s := service{number: number}
		for _, ip := range append(s.endpoints(), s.other().endpoints()...) {
			if seen[ip] || !within.Contains(ip) {
				t.Fatalf("%s of %s is taken, or outside %s", ip, s.name(), within)
			}
			seen[ip] = true
		}
	}
}

func TestCallLearnsWhoAnswered(t *testing.T) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 7)})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	go answer(listener)
	address := netip.MustParseAddrPort(listener.Addr().String())
	if got, err := call(address, time.Minute); err != nil || got.From != address.Addr() {
		t.Errorf("got %v, %v; want a reply from %s", got, err, address.Addr())
	}
}
