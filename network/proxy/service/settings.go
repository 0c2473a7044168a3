package service

import (
	"net/netip"
	"slices"
	"time"

	"keelson/internal/ipfamily"
)

// Settings are a back end's inputs besides the frontends. They are fixed for its life: when they change, a new back end
// is made and its Replace is called.
type Settings struct {
	// IPv6First is set if the node's first address is an IPv6 one.
	IPv6First bool
	// MasqueradeMark is the one bit of the packet mark that asks for masquerade.
	MasqueradeMark uint32
	// MasqueradeAll masquerades every connection to a cluster IP.
	MasqueradeAll bool
	// Pods says how traffic from pods is detected.
	Pods PodTraffic
	// NodePortAddresses limits the node's addresses that serve NodePorts. A
	// family that has no prefix here is not limited.
	NodePortAddresses []netip.Prefix
	// LocalhostNodePorts serves NodePorts on 127.0.0.0/8 too. ::1 never does.
	LocalhostNodePorts bool
	// TCPBeLiberal says that conntrack marks no packet invalid for being outside
	// the window, so that invalid packets need not be dropped.
	TCPBeLiberal bool
	// IPVS is for that back end alone.
	IPVS IPVSSettings
}

// PodTraffic says how traffic from pods is detected (kube-proxy's detectLocalMode). At most one field is set. With
// none, or with no CIDR of a family, it cannot be detected.
type PodTraffic struct {
	// CIDRs hold the pods' addresses: at most one for each family.
	CIDRs []netip.Prefix
	// Interface is the bridge on which pods' traffic arrives.
	Interface string
	// InterfacePrefix starts the name of each link on which it arrives.
	InterfacePrefix string
}

// CIDR returns the pods' range in one family.
func (p PodTraffic) CIDR(family ipfamily.Family) (netip.Prefix, bool) {
	if found := prefixesOf(family, p.CIDRs); len(found) > 0 {
		return found[0], true
	}
	return netip.Prefix{}, false
}

// IPVSSettings are the ipvs section of the configuration. A zero timeout leaves
// the kernel's own, and an empty scheduler means round robin.
type IPVSSettings struct {
	Scheduler                             string
	ExcludeCIDRs                          []netip.Prefix
	StrictARP                             bool
	TCPTimeout, TCPFinTimeout, UDPTimeout time.Duration
}

// Families returns the node's primary family, and then the secondary one.
func (s Settings) Families() [2]ipfamily.Family {
	if s.IPv6First {
		return [2]ipfamily.Family{ipfamily.IPv6, ipfamily.IPv4}
	}
	return [2]ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6}
}

// NodePortPrefixes returns the ranges in which the node's addresses of one
// family serve NodePorts: at least one, and none within another. Loopback
// addresses are subject to LocalhostNodePorts besides.
func (s Settings) NodePortPrefixes(family ipfamily.Family) []netip.Prefix {
	if found := outermost(prefixesOf(family, s.NodePortAddresses)); len(found) > 0 {
		return found
	}
	return []netip.Prefix{netip.PrefixFrom(family.Any(), 0)}
}

func prefixesOf(family ipfamily.Family, prefixes []netip.Prefix) []netip.Prefix {
	var found []netip.Prefix
	for _, prefix := range prefixes {
		if ipfamily.Of(prefix.Addr()) == family {
			found = append(found, prefix.Masked())
		}
	}
	return found
}

// outermost sorts masked prefixes and drops those that lie within another.
func outermost(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	var kept []netip.Prefix
	for _, prefix := range prefixes {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(prefix) {
			kept = append(kept, prefix)
		}
	}
	return kept
}

// ServesNodePorts reports whether one of the node's addresses is within NodePortPrefixes.
func (s Settings) ServesNodePorts(ip netip.Addr) bool {
	return slices.ContainsFunc(s.NodePortPrefixes(ipfamily.Of(ip)), func(p netip.Prefix) bool { return p.Contains(ip) })
}
