package ipvs

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"keelson/network/proxy/dataplanetest"
)

// This needs no IPVS, so it also runs where the other kernel tests are skipped.
func TestEachChangeOfAnAddressIsNoticedOnce(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	link, linkErr := netlink.LinkByName("lo")
	events, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_IFADDR)
	if err := errors.Join(linkErr, err); err != nil {
		t.Fatal(err)
	}
	defer events.Close()
	for _, ip := range []netip.Addr{netip.MustParseAddr("10.96.0.1"), netip.MustParseAddr("fd00::1")} {
		for i, change := range []func(netlink.Link, netip.Addr) error{bind, unbind} {
			if err := change(link, ip); err != nil {
				t.Fatal(err)
			}
			if _, bound, err := addresses(link); err != nil || slices.Contains(bound, ip) != (i == 0) {
				t.Errorf("after change %d of %s, the link has %v, %v", i, ip, bound, err)
			}
			if drain(events) != ip.Is4() || drain(events) {
				t.Errorf("change %d of %s was not reported once, and only for the subscribed family", i, ip)
			}
		}
	}
}
