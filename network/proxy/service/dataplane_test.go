package service_test

import (
	"fmt"
	"net/netip"
	"testing"

	"keelson/network/proxy/service"
)

func TestListingsOfOneAddressAreMerged(t *testing.T) {
	at := netip.MustParseAddrPort
	first, second := service.AddressOf(at("10.96.0.1:80"), service.TCP), service.AddressOf(at("10.96.0.2:80"), service.TCP)
	got := ""
	for _, l := range service.Normalize([]service.Listing{
		{Address: second, Service: "shop/web", Backends: []netip.AddrPort{at("10.1.0.3:80"), at("10.1.0.2:80")}},
		{Address: first, Service: "shop/idle"},
		{Address: second, Backends: []netip.AddrPort{at("10.1.0.3:80"), at("10.1.0.1:80")}},
	}) {
		got += fmt.Sprintln(l.Address, l.Service, l.Backends)
	}
	if want := "10.96.0.1:80/tcp shop/idle []\n10.96.0.2:80/tcp shop/web [10.1.0.1:80 10.1.0.2:80 10.1.0.3:80]\n"; got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
