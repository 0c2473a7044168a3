package compiler

import (
	"net/netip"
	"slices"
)

// An End is one end of a connection.
type End struct {
	// Pod is nil for an address that is no pod's, or is that of a pod on its host's network.
	Pod *Pod
	// Namespace holds the labels of the pod's namespace.
	Namespace Labels
	// Address is not valid for a pod that has none yet.
	Address netip.Addr
}

// A Connection is one that might be made.
type Connection struct {
	From, To End
	Protocol Protocol
	Port     uint16
}

// A Decision is what the policies of one end say about a connection.
type Decision struct {
	// Isolating are the policies that select the pod in this direction.
	Isolating []*Policy
	// By is the first of them that allows the connection, or nil, and Rule the number of its rule, from 1.
	By   *Policy
	Rule int
}

// Allowed reports whether this end lets the connection pass.
func (d Decision) Allowed() bool { return len(d.Isolating) == 0 || d.By != nil }

// Decide takes the policies of the source's namespace for Egress, and of the destination's for Ingress.
func Decide(policies []*Policy, direction Direction, c Connection) (d Decision) {
	own, peer := c.To, c.From
	if direction == Egress {
		own, peer = peer, own
	}
	for _, policy := range policies {
		if own.Pod == nil || !policy.isolates[direction] || !policy.pods.matches(own.Pod.Labels) {
			continue
		}
		d.Isolating = append(d.Isolating, policy)
		if i := slices.IndexFunc(policy.rules[direction], func(r rule) bool { return r.hasPeer(peer) && r.hasPort(c) }); i >= 0 && d.By == nil {
			d.By, d.Rule = policy, i+1
		}
	}
	return d
}

func (r rule) hasPeer(peer End) bool {
	return r.anyPeer || slices.ContainsFunc(r.blocks, func(block Range) bool { return block.contains(peer.Address) }) ||
		peer.Pod != nil && slices.ContainsFunc(r.groups, func(g group) bool { return g.selects(peer.Pod, peer.Namespace, true) })
}

func (r rule) hasPort(c Connection) bool {
	return r.anyPort || slices.ContainsFunc(r.ports, func(p port) bool {
		if p.name != "" {
			p.first = c.To.Pod.Port(p.name, p.protocol)
			p.last = p.first
		}
		return p.protocol == c.Protocol && p.last != 0 && p.first <= c.Port && c.Port <= p.last
	})
}
