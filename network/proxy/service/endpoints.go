package service

import (
	"slices"

	"keelson/internal/ipfamily"
)

// A candidate is an endpoint with its target port for one Service port.
type candidate struct {
	*endpoint
	port uint16
}

// A choice holds the backends of one Service port in one family, for each traffic policy.
type choice struct {
	cluster, local, serving []Backend
}

func candidatesFor(p port, family ipfamily.Family, from []slice) []candidate {
	var found []candidate
	for _, s := range from {
		at := slices.IndexFunc(s.ports, func(q port) bool { return q.name == p.name && q.protocol == p.protocol })
		if s.family != family || at < 0 {
			continue
		}
		for i := range s.endpoints {
			found = append(found, candidate{&s.endpoints[i], s.ports[at].number})
		}
	}
	return found
}

// choose prefers ready endpoints, and falls back on those that serve while they terminate.
func choose(all []candidate, node Node, s *spec, protocol Protocol) choice {
	inTopology := topologyFilter(all, node)
	var c choice
	if c.cluster = backends(all, func(e candidate) bool { return e.ready && inTopology(e) }); c.cluster == nil {
		c.cluster = backends(all, func(e candidate) bool { return e.serving && e.terminating })
	}
	if s.internalLocal || s.externalLocal {
		if c.local = backends(all, func(e candidate) bool { return e.local && e.ready }); c.local == nil {
			c.local = backends(all, func(e candidate) bool { return e.local && e.serving && e.terminating })
		}
	}
	if protocol == UDP {
		// publishNotReadyAddresses makes an endpoint ready that is not serving.
		c.serving = backends(all, func(e candidate) bool { return e.ready || e.serving })
	}
	return c
}

// topologyFilter returns the filter that topology hints impose. Hints apply only if all ready endpoints have them and
// some name this node or zone. Otherwise they are still being updated.
func topologyFilter(all []candidate, node Node) func(candidate) bool {
	applies := func(hinted, here func(candidate) bool) bool {
		return !slices.ContainsFunc(all, func(e candidate) bool { return e.ready && !hinted(e) }) &&
			slices.ContainsFunc(all, func(e candidate) bool { return e.ready && here(e) })
	}
	sameNode := func(e candidate) bool { return e.forThisNode }
	if !node.Omit.NodeHints && applies(func(e candidate) bool { return e.hasNodeHints }, sameNode) {
		return sameNode
	}
	sameZone := func(e candidate) bool { return slices.Contains(e.zones, node.Zone) }
	if applies(func(e candidate) bool { return len(e.zones) > 0 }, sameZone) {
		return sameZone
	}
	return func(candidate) bool { return true }
}

// backends returns the candidates that pass a test, sorted and each once.
func backends(all []candidate, wanted func(candidate) bool) []Backend {
	// This usually stays on the stack. Garbage between the long-lived lists would fragment the heap.
	found := make([]Backend, 0, 32)
	for _, e := range all {
		if wanted(e) {
			found = append(found, Backend{IP: e.ip, Port: e.port, Hairpin: e.local || !e.hasNodeName})
		}
	}
	slices.SortFunc(found, func(a, b Backend) int { return a.AddrPort().Compare(b.AddrPort()) })
	distinct := found[:0]
	for _, b := range found {
		if last := len(distinct) - 1; last >= 0 && distinct[last].AddrPort() == b.AddrPort() {
			distinct[last].Hairpin = distinct[last].Hairpin || b.Hairpin
		} else {
			distinct = append(distinct, b)
		}
	}
	return append([]Backend(nil), distinct...)
}
