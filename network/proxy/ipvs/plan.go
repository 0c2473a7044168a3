package ipvs

import (
	"net/netip"

	"keelson/network/proxy/service"
)

// A step adds or deletes one real server, or changes its weight.
type step struct {
	command uint8
	address netip.AddrPort
	weight  uint32
}

// A plan turns the real servers that one virtual server has into those it should have.
type plan struct {
	// grow comes before shrink, so that there is always a server to choose.
	grow, shrink []step
	// serving and draining count the servers afterwards, with weight 1 and 0.
	serving, draining int
}

// planFor drains a real server that is no longer a backend: it sets its weight to 0, and a later
// plan deletes it once it has no connections. UDP flows never end by themselves, so a UDP
// server is deleted as soon as its endpoint stops serving.
func planFor(f *service.Frontend, have []realServer) plan {
	wanted := f.Backends
	if f.Affinity > 0 {
		wanted = nil // nftables serves it
	}
	p := plan{serving: len(wanted)}
	weights := make(map[netip.AddrPort]uint32, len(have))
	for _, s := range have {
		weights[s.address] = s.weight
		switch {
		case service.HasBackend(wanted, s.address):
		case f.Protocol == service.UDP && !service.HasBackend(f.Serving, s.address), s.weight == 0 && s.connections == 0:
			p.shrink = append(p.shrink, step{deleteServer, s.address, 0})
		default:
			if p.draining++; s.weight != 0 {
				p.shrink = append(p.shrink, step{setServer, s.address, 0})
			}
		}
	}
	for _, backend := range wanted {
		if weight, exists := weights[backend.AddrPort()]; !exists {
			p.grow = append(p.grow, step{newServer, backend.AddrPort(), 1})
		} else if weight != 1 {
			p.grow = append(p.grow, step{setServer, backend.AddrPort(), 1})
		}
	}
	return p
}
