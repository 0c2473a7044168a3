package ipvs

import (
	"context"
	"errors"
	"net/netip"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// needsLink reports whether a frontend's address must be bound to the dummy link.
func (s *state) needsLink(address service.Address) bool {
	return !address.OnNode() && !containsIP(s.nodeIPs, address.IP)
}

func (s *state) servesNodePorts(ip netip.Addr) bool {
	return containsIP(s.nodeIPs, ip) && s.settings.ServesNodePorts(ip)
}

// virtualsOf returns the virtual servers that a frontend can have.
func (s *state) virtualsOf(address service.Address) (all []service.Address) {
	if !address.OnNode() {
		return []service.Address{address}
	}
	for _, ip := range s.nodeIPs {
		if ipfamily.Of(ip) == address.Family() && s.servesNodePorts(ip) {
			all = append(all, service.Address{IP: ip, Port: address.Port, Protocol: address.Protocol})
		}
	}
	return all
}

// frontendFor returns the frontend that a virtual server implements, or nil.
func (s *state) frontendFor(virtual service.Address) *service.Frontend {
	f := s.frontends[virtual]
	if f == nil && s.servesNodePorts(virtual.IP) {
		f = s.frontends[virtual.AsNodePort()]
	}
	if f == nil || f.Kind == service.HealthCheck {
		return nil
	}
	return f
}

func (s *state) record(f service.Frontend) {
	if s.frontends[f.Address] == nil && s.needsLink(f.Address) {
		s.addressRefs[f.IP]++
	}
	s.frontends[f.Address] = &f
}

// update adds real servers, then changes the nftables table, then does the rest. So IPVS has a real
// server for whatever the table accepts, and a new address is not served before the table filters it.
func (s *state) update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	for _, f := range changed {
		known := s.frontends[f.Address] != nil
		if s.record(f); known {
			for _, virtual := range s.virtualsOf(f.Address) {
				_ = s.sync(virtual, false) // install tries again, and reports
			}
		}
	}
	if err := s.remove(removed); err != nil {
		return err
	}
	if err := s.nft.Update(ctx, changed, removed); err != nil {
		return err
	}
	return s.install(ctx, changed)
}

// install programs frontends that have been recorded, and removes again those that the kernel refuses.
func (s *state) install(ctx context.Context, frontends []service.Frontend) error {
	refused := service.Refused{}
	var addresses []service.Address
	for _, f := range frontends {
		var err error
		for _, virtual := range s.virtualsOf(f.Address) {
			err = errors.Join(err, s.sync(virtual, true))
		}
		if err == nil && s.needsLink(f.Address) {
			err = bind(s.link, f.IP)
		}
		if ctx.Err() != nil || errors.Is(err, errScheduler) {
			return errors.Join(ctx.Err(), err)
		} else if err != nil {
			refused[f.Address], addresses = err, append(addresses, f.Address)
		}
	}
	if len(refused) == 0 {
		return nil
	}
	if err := errors.Join(s.remove(addresses), s.nft.Update(ctx, nil, addresses)); err != nil {
		return err
	}
	return refused
}

func (s *state) remove(addresses []service.Address) (err error) {
	for _, address := range addresses {
		if s.frontends[address] == nil {
			continue
		}
		delete(s.frontends, address)
		if s.needsLink(address) {
			if s.addressRefs[address.IP]--; s.addressRefs[address.IP] == 0 {
				delete(s.addressRefs, address.IP)
				err = errors.Join(err, unbind(s.link, address.IP))
			}
		}
		for _, virtual := range s.virtualsOf(address) {
			err = errors.Join(err, s.sync(virtual, true))
		}
	}
	return err
}

// sync makes one virtual server match its frontend. The virtual server exists while it has real
// servers. Without shrink, sync only adds real servers and restores their weights.
func (s *state) sync(virtual service.Address, shrink bool) (err error) {
	var p plan
	if f := s.frontendFor(virtual); f != nil {
		var have []realServer
		if s.virtuals[virtual] {
			if have, err = s.client.servers(virtual); err != nil {
				return err
			}
		}
		p = planFor(f, have)
	}
	if p.serving > 0 && !s.virtuals[virtual] {
		if err := s.client.putService(newService, virtual, s.settings.IPVS.Scheduler); err != nil {
			return err
		}
		s.virtuals[virtual] = true
	}
	steps := p.grow
	if shrink {
		steps = append(steps, p.shrink...)
	}
	for _, next := range steps {
		if err := s.client.apply(virtual, next); err != nil {
			return err
		}
	}
	if delete(s.draining, virtual); p.draining > 0 {
		s.draining[virtual] = true
	}
	if shrink && p.serving+p.draining == 0 && s.virtuals[virtual] {
		delete(s.virtuals, virtual)
		return s.client.deleteService(virtual)
	}
	return nil
}
