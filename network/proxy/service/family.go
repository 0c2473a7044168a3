package service

import (
	"net/netip"

	"keelson/internal/ipfamily"
)

// Family is an alias of ipfamily.Family, until its users have moved.
type Family = ipfamily.Family

// The IP versions.
const (
	IPv4 = ipfamily.IPv4
	IPv6 = ipfamily.IPv6
)

// FamilyOf is ipfamily.Of.
func FamilyOf(ip netip.Addr) Family { return ipfamily.Of(ip) }
