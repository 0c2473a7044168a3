// Package ipfamily names the two IP versions, for the Service proxy, the pod
// network and the netfilter code that they share.
package ipfamily

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// A Family is an IP version.
type Family uint8

// The IP versions.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// Of returns the family of an address.
func Of(ip netip.Addr) Family {
	if ip.Is4() {
		return IPv4
	}
	return IPv6
}

// Any returns the family's unspecified address: 0.0.0.0 or ::.
func (f Family) Any() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// AF returns the kernel's number for the family: AF_INET or AF_INET6, which netfilter's NFPROTO constants equal.
func (f Family) AF() uint8 {
	if f == IPv4 {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func (f Family) String() string { return fmt.Sprintf("IPv%d", uint8(f)) }
