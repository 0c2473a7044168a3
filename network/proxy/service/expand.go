package service

import (
	"net/netip"
	"slices"

	"keelson/internal/ipfamily"
)

// frontends returns all frontends of one Service, in the families in which it has a cluster IP.
func frontends(name string, s *spec, from []slice, node Node) []Frontend {
	var all []Frontend
	for _, clusterIP := range s.clusterIPs {
		family := ipfamily.Of(clusterIP)
		var readyHere []candidate
		for _, p := range s.ports {
			candidates := candidatesFor(p, family, from)
			all = append(all, portFrontends(name, s, p, clusterIP, choose(candidates, node, s, p.protocol), node)...)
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

// sourceRanges returns the clients that may use a load balancer's address. A node that has the address on an interface
// sends from it, so the address itself is allowed if one of the node's is.
func sourceRanges(configured []netip.Prefix, vip netip.Addr, nodeIPs []netip.Addr) []netip.Prefix {
	ranges := prefixesOf(ipfamily.Of(vip), configured)
	if slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return slices.ContainsFunc(nodeIPs, p.Contains) }) {
		ranges = append(ranges, netip.PrefixFrom(vip, vip.BitLen()))
	}
	return outermost(ranges)
}
