package service

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"keelson/internal/ipfamily"
)

// A Dataplane makes the kernel match the frontends it is given, in both
// families. Making one changes nothing in the kernel, and dropping one leaves
// the kernel as it is. Its methods are called one at a time. List, Cleanup and
// RemoveStock work with zero Settings and without a Replace, and succeed where
// the kernel or the programs that the back end needs are absent.
type Dataplane interface {
	// Replace installs exactly these frontends, whatever the kernel held, with
	// no moment in which a frontend that stays is not served.
	Replace(ctx context.Context, all []Frontend) error
	// Update applies one change, at a cost in proportion to it. A removed address
	// may be one that was refused. After an error other than Refused, the caller
	// calls Replace.
	Update(ctx context.Context, changed []Frontend, removed []Address) error
	// Check returns an error that says what is missing if someone has removed
	// rules, and the caller then calls Replace. It is called every few seconds,
	// so it must cost next to nothing while the kernel's rules do not change.
	// An Outage is only news, and calls for nothing.
	Check(ctx context.Context) error
	// List reads the frontends from the kernel, without those of kind HealthCheck.
	List(ctx context.Context) ([]Listing, error)
	// Cleanup removes all that this back end ever installs, and nothing else.
	Cleanup(ctx context.Context) error
	// RemoveStock removes what kube-proxy leaves behind in the same mode, and
	// spares what this back end has installed.
	RemoveStock(ctx context.Context) error
}

// A Listing is a frontend as the kernel has it.
type Listing struct {
	Address
	// Service is as in Frontend, or empty if the kernel does not hold it.
	Service string
	// Backends are all that any client can be sent to, sorted, each once.
	Backends []netip.AddrPort
}

// Refused is the error of a Replace or Update that did all it was asked, except
// that these frontends could not be programmed and are now absent.
type Refused map[Address]error

func (r Refused) Error() string {
	if len(r) == 0 {
		return "no frontend was refused"
	}
	first := slices.MinFunc(slices.Collect(maps.Keys(r)), Address.Compare)
	return fmt.Sprintf("%d frontends were refused; %s: %v", len(r), first, r[first])
}

// OrNil returns the refusals as an error, if there are any.
func (r Refused) OrNil() error {
	if len(r) == 0 {
		return nil
	}
	return r
}

// An Outage says that no rule of the secondary family can be written. It is why
// that family's frontends are Refused, although their older rules may remain.
// The back end tries again in Check.
type Outage struct {
	Family ipfamily.Family
	Err    error
}

func (o Outage) Error() string { return fmt.Sprintf("%s rules cannot be written: %v", o.Family, o.Err) }

// Settings are what a back end knows besides frontends. They are fixed for its
// life: when they change, a new one is made and its Replace is called.
type Settings struct {
	// IPv6First is set if the node's first address is an IPv6 one.
	IPv6First bool
	// MasqueradeMark is the one bit of the packet mark that asks for masquerade.
	MasqueradeMark uint32
	// MasqueradeAll masquerades every connection to a cluster IP.
	MasqueradeAll bool
	// Pods tells traffic from pods.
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

// PodTraffic says how traffic from pods is told. At most one field is set; with
// none, or with no CIDR of a family, it cannot be told.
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
