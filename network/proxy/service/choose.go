package service

import (
	"net/netip"
	"slices"

	"keelson/internal/ipfamily"
)

// A candidate is an endpoint with the number that it gives one Service port.
type candidate struct {
	*endpoint
	port uint16
}

// A choice is the backends of one Service port in one family, for each policy.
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
func choose(all []candidate, zone string, s *spec, protocol Protocol) choice {
	near := nearness(all, zone)
	var c choice
	if c.cluster = backends(all, func(e candidate) bool { return e.ready && near(e) }); c.cluster == nil {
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

// nearness returns the test that topology hints impose. Hints count only if all
// ready endpoints have them and some point here; otherwise they are in flux.
func nearness(all []candidate, zone string) func(candidate) bool {
	applies := func(hinted, here func(candidate) bool) bool {
		return !slices.ContainsFunc(all, func(e candidate) bool { return e.ready && !hinted(e) }) &&
			slices.ContainsFunc(all, func(e candidate) bool { return e.ready && here(e) })
	}
	sameNode := func(e candidate) bool { return e.forThisNode }
	if applies(func(e candidate) bool { return e.hasNodeHints }, sameNode) {
		return sameNode
	}
	sameZone := func(e candidate) bool { return slices.Contains(e.zones, zone) }
	if applies(func(e candidate) bool { return len(e.zones) > 0 }, sameZone) {
		return sameZone
	}
	return func(candidate) bool { return true }
}

// backends returns the candidates that pass a test, sorted and each once.
func backends(all []candidate, wanted func(candidate) bool) []Backend {
	// On the stack, mostly: garbage among the lists that are kept leaves pages half used.
	found := make([]Backend, 0, 32)
	for _, e := range all {
		if wanted(e) {
			found = append(found, Backend{IP: e.ip, Port: e.port, Hairpin: e.local || !e.placed})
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

// frontends returns all that one Service asks for. A family exists for a
// Service only if it has a cluster IP in it.
func frontends(name string, s *spec, from []slice, node Node) []Frontend {
	var all []Frontend
	for _, clusterIP := range s.clusterIPs {
		family := ipfamily.Of(clusterIP)
		var readyHere []candidate
		for _, p := range s.ports {
			candidates := candidatesFor(p, family, from)
			all = append(all, portFrontends(name, s, p, clusterIP, choose(candidates, node.Zone, s, p.protocol), node)...)
			for _, e := range candidates {
				if s.healthCheckPort != 0 && e.local && e.ready {
					readyHere = append(readyHere, candidate{endpoint: e.endpoint})
				}
			}
		}
		if s.healthCheckPort != 0 {
			all = append(all, Frontend{
				Address: Address{family.Any(), s.healthCheckPort, TCP}, Kind: HealthCheck, Service: name,
				Backends: backends(readyHere, func(candidate) bool { return true }),
			})
		}
	}
	return all
}

func portFrontends(name string, s *spec, p port, clusterIP netip.Addr, c choice, node Node) []Frontend {
	if p.name != "" {
		name += ":" + p.name
	}
	frontend := func(kind Kind, ip netip.Addr, number uint16, local bool) Frontend {
		f := Frontend{
			Address: Address{ip, number, p.protocol}, Kind: kind, Service: name,
			LocalPolicy: local, Affinity: s.affinity, Backends: c.cluster, Serving: c.serving,
		}
		if local {
			f.Backends, f.Drop = c.local, len(c.local) == 0 && len(c.cluster) > 0
		}
		if f.KeepsSource() {
			f.InCluster = c.cluster
		}
		return f
	}
	family := ipfamily.Of(clusterIP)
	all := []Frontend{frontend(ClusterIP, clusterIP, p.number, s.internalLocal)}
	if p.nodePort != 0 {
		all = append(all, frontend(NodePort, family.Any(), p.nodePort, s.externalLocal))
	}
	for _, ip := range s.loadBalancerIPs {
		if ipfamily.Of(ip) == family {
			f := frontend(LoadBalancer, ip, p.number, s.externalLocal)
			f.SourceRanges = sourceRanges(s.sourceRanges, ip, node.IPs)
			all = append(all, f)
		}
	}
	for _, ip := range s.externalIPs {
		if ipfamily.Of(ip) == family {
			all = append(all, frontend(ExternalIP, ip, p.number, s.externalLocal))
		}
	}
	return all
}

// sourceRanges returns the clients that may use a load balancer's address. A node
// that holds the address uses it as its source, so it is allowed if the node is.
func sourceRanges(configured []netip.Prefix, vip netip.Addr, nodeIPs []netip.Addr) []netip.Prefix {
	ranges := prefixesOf(ipfamily.Of(vip), configured)
	if slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return slices.ContainsFunc(nodeIPs, p.Contains) }) {
		ranges = append(ranges, netip.PrefixFrom(vip, vip.BitLen()))
	}
	return outermost(ranges)
}
