// Package service owns what a Service means on one node. Its Model turns Services, EndpointSlices and the Node into
// frontends with their backends, and Dataplane states what a back end must do with them. Back ends see no Kubernetes
// types, and nothing here does I/O.
package service

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"keelson/internal/ipfamily"
)

// A Protocol is a transport, by its IP protocol number.
type Protocol uint8

// The transports that a Service can use.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// String returns the name in lower case, as netfilter's programs spell it.
func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	}
	return fmt.Sprint(uint8(p))
}

// An Address is where clients send traffic, and identifies a frontend. For a
// port on the node itself, IP is the family's unspecified address.
type Address struct {
	IP       netip.Addr
	Port     uint16
	Protocol Protocol
}

// AddressOf returns the address of a protocol's port.
func AddressOf(at netip.AddrPort, protocol Protocol) Address {
	return Address{at.Addr(), at.Port(), protocol}
}

// AsNodePort returns the port on the node that has the same family, number and protocol.
func (a Address) AsNodePort() Address { return Address{a.Family().Any(), a.Port, a.Protocol} }

// Family returns the address's IP version.
func (a Address) Family() ipfamily.Family { return ipfamily.Of(a.IP) }

// OnNode reports whether the address is a port on the node's own addresses.
func (a Address) OnNode() bool { return a.IP.IsUnspecified() }

// Compare orders addresses.
func (a Address) Compare(b Address) int {
	return cmp.Or(a.IP.Compare(b.IP), cmp.Compare(a.Port, b.Port), cmp.Compare(a.Protocol, b.Protocol))
}

func (a Address) String() string {
	return netip.AddrPortFrom(a.IP, a.Port).String() + "/" + a.Protocol.String()
}

// A Kind says which field of a Service an address comes from.
type Kind uint8

// The kinds of frontend.
const (
	ClusterIP Kind = iota
	NodePort
	// HealthCheck is a healthCheckNodePort, which the proxy answers itself. A
	// back end translates nothing, and at most lets it through the firewall.
	// Its Backends are the ready endpoints on this node, without ports.
	HealthCheck
	LoadBalancer
	ExternalIP
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "NodePort", "HealthCheck", "LoadBalancer", "ExternalIP"}[k]
}

// A Backend is one endpoint of a frontend, in the frontend's family.
type Backend struct {
	IP   netip.Addr
	Port uint16
	// Hairpin is set if the endpoint is on this node or names no node. A
	// connection from it that is sent back to it must then be masqueraded.
	Hairpin bool
}

// AddrPort returns where the backend listens.
func (b Backend) AddrPort() netip.AddrPort { return netip.AddrPortFrom(b.IP, b.Port) }

// HasBackend reports whether one of some sorted backends listens on an address.
func HasBackend(sorted []Backend, address netip.AddrPort) bool {
	_, found := slices.BinarySearchFunc(sorted, address, func(b Backend, a netip.AddrPort) int { return b.AddrPort().Compare(a) })
	return found
}

// A Frontend is one address of one Service port, and what becomes of a new
// connection to it. Its lists are sorted, hold no duplicates, and are shared:
// a reader may keep them, and must not change them.
//
// A back end takes these steps in order:
//
//  1. With SourceRanges, and unless the frontend Rejects, drop other clients.
//  2. If KeepsSource, send pods (see Settings.Pods) and the node itself to
//     InCluster, and masquerade the node.
//  3. With no Backends, drop if Drop is set, and otherwise reject.
//  4. Send the connection to one of Backends. For a ClusterIP, masquerade it
//     under Settings.MasqueradeAll, or if pods can be detected and it is not from
//     one. For the other kinds, masquerade it unless KeepsSource.
//
// Hairpin connections are masqueraded in every case.
type Frontend struct {
	Address
	Kind Kind
	// LocalPolicy is set if the traffic policy that governs this kind is Local.
	LocalPolicy bool
	// Drop is set if Backends is empty although there are endpoints elsewhere.
	Drop bool
	// Service is "namespace/name", or "namespace/name:port" for a named port.
	// Frontends with the same Service, protocol and family share their affinity.
	Service string
	// Affinity is how long an idle client stays with its backend, or zero.
	Affinity time.Duration
	// Backends are the endpoints that the policy and the topology allow.
	Backends []Backend
	// InCluster is set only if KeepsSource, and is empty only if Rejects.
	InCluster []Backend
	// Serving is set for UDP only: all endpoints that may keep the flows they
	// have, whether or not they get new ones.
	Serving []Backend
	// SourceRanges are the only clients of a LoadBalancer, if there are any.
	// They are in the frontend's family, and none lies within another.
	SourceRanges []netip.Prefix
}

// KeepsSource reports whether the frontend is under an external Local policy.
func (f Frontend) KeepsSource() bool {
	return f.LocalPolicy && f.Kind != ClusterIP && f.Kind != HealthCheck
}

// Rejects reports whether the Service port has no usable endpoint anywhere.
func (f Frontend) Rejects() bool {
	return f.Kind != HealthCheck && len(f.Backends) == 0 && !f.Drop
}

// Equal reports whether two frontends are the same in every respect.
func (f Frontend) Equal(g Frontend) bool {
	return f.Address == g.Address && f.Kind == g.Kind && f.LocalPolicy == g.LocalPolicy &&
		f.Drop == g.Drop && f.Service == g.Service && f.Affinity == g.Affinity &&
		slices.Equal(f.Backends, g.Backends) && slices.Equal(f.InCluster, g.InCluster) &&
		slices.Equal(f.Serving, g.Serving) && slices.Equal(f.SourceRanges, g.SourceRanges)
}
