package ipvs

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// needsLink reports whether a frontend's address must be bound to the dummy link.
func (d *Dataplane) needsLink(address service.Address) bool {
	return !address.OnNode() && !containsIP(d.nodeIPs, address.IP)
}

func (d *Dataplane) servesNodePorts(ip netip.Addr) bool {
	return containsIP(d.nodeIPs, ip) && d.settings.ServesNodePorts(ip)
}

// virtualsOf returns the virtual servers that a frontend can have.
func (d *Dataplane) virtualsOf(address service.Address) (all []service.Address) {
	if !address.OnNode() {
		return []service.Address{address}
	}
	for _, ip := range d.nodeIPs {
		if ipfamily.Of(ip) == address.Family() && d.servesNodePorts(ip) {
			all = append(all, service.Address{IP: ip, Port: address.Port, Protocol: address.Protocol})
		}
	}
	return all
}

// frontendFor returns the frontend that a virtual server implements, or nil.
func (d *Dataplane) frontendFor(virtual service.Address) *service.Frontend {
	f := d.frontends[virtual]
	if f == nil && d.servesNodePorts(virtual.IP) {
		f = d.frontends[virtual.AsNodePort()]
	}
	if f == nil || f.Kind == service.HealthCheck {
		return nil
	}
	return f
}

func (d *Dataplane) record(f service.Frontend) {
	if d.frontends[f.Address] == nil && d.needsLink(f.Address) {
		d.addressRefs[f.IP]++
	}
	d.frontends[f.Address] = &f
}

// update adds real servers, then changes the nftables table, then does the rest. So IPVS has a real
// server for whatever the table accepts, and a new address is not served before the table filters it.
func (d *Dataplane) update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	for _, f := range changed {
		known := d.frontends[f.Address] != nil
		if d.record(f); known {
			for _, virtual := range d.virtualsOf(f.Address) {
				_ = d.sync(virtual, false) // install tries again, and reports
			}
		}
	}
	if err := d.remove(removed); err != nil {
		return err
	}
	if err := d.nft.Update(ctx, changed, removed); err != nil {
		return err
	}
	return d.install(ctx, changed)
}

// install programs frontends that have been recorded, and removes again those that the kernel refuses.
func (d *Dataplane) install(ctx context.Context, frontends []service.Frontend) error {
	refused := service.Refused{}
	for _, f := range frontends {
		var err error
		for _, virtual := range d.virtualsOf(f.Address) {
			err = errors.Join(err, d.sync(virtual, true))
		}
		if err == nil && d.needsLink(f.Address) {
			err = bind(d.link, f.IP)
		}
		if ctx.Err() != nil || errors.Is(err, errScheduler) {
			return errors.Join(ctx.Err(), err)
		} else if err != nil {
			refused[f.Address] = err
		}
	}
	if len(refused) == 0 {
		return nil
	}
	addresses := slices.Collect(maps.Keys(refused))
	if err := errors.Join(d.remove(addresses), d.nft.Update(ctx, nil, addresses)); err != nil {
		return err
	}
	return refused
}

func (d *Dataplane) remove(addresses []service.Address) (err error) {
	for _, address := range addresses {
		if d.frontends[address] == nil {
			continue
		}
		delete(d.frontends, address)
		if d.needsLink(address) {
			if d.addressRefs[address.IP]--; d.addressRefs[address.IP] == 0 {
				delete(d.addressRefs, address.IP)
				err = errors.Join(err, unbind(d.link, address.IP))
			}
		}
		for _, virtual := range d.virtualsOf(address) {
			err = errors.Join(err, d.sync(virtual, true))
		}
	}
	return err
}

// sync makes one virtual server match its frontend. The virtual server exists while it has real
// servers. Without shrink, sync only adds real servers and restores their weights.
func (d *Dataplane) sync(virtual service.Address, shrink bool) (err error) {
	var p plan
	if f := d.frontendFor(virtual); f != nil {
		var have []realServer
		if d.virtuals[virtual] {
			if have, err = d.client.servers(virtual); err != nil {
				return err
			}
		}
		p = planFor(f, have)
	}
	if p.serving > 0 && !d.virtuals[virtual] {
		if err := d.client.putService(newService, virtual, d.settings.IPVS.Scheduler); err != nil {
			return err
		}
		d.virtuals[virtual] = true
	}
	steps := p.grow
	if shrink {
		steps = append(steps, p.shrink...)
	}
	for _, next := range steps {
		if err := d.client.apply(virtual, next); err != nil {
			return err
		}
	}
	if delete(d.draining, virtual); p.draining > 0 {
		d.draining[virtual] = true
	}
	if shrink && p.serving+p.draining == 0 && d.virtuals[virtual] {
		delete(d.virtuals, virtual)
		return d.client.deleteService(virtual)
	}
	return nil
}
