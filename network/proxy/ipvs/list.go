package ipvs

import (
	"context"
	"errors"

	"github.com/vishvananda/netlink"

	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

// List returns the nftables table's frontends, with the real servers that take new connections.
func (d *Dataplane) List(ctx context.Context) ([]service.Listing, error) {
	all, err := nftables.NewForIPVS(service.Settings{}, nil).List(ctx)
	if err != nil || len(all) == 0 {
		return nil, err
	}
	link, err := findLink()
	if link == nil {
		return all, err
	}
	index := map[service.Address]*service.Listing{}
	for i := range all {
		index[all[i].Address] = &all[i]
	}
	err = eachVirtual(link, func(c client, virtual service.Address, local, _ bool) error {
		l := index[virtual]
		if l == nil && local {
			l = index[virtual.AsNodePort()]
		}
		if l == nil {
			return nil
		}
		servers, err := c.servers(virtual)
		for _, s := range servers {
			if s.weight > 0 {
				l.Backends = append(l.Backends, s.address)
			}
		}
		return err
	})
	return service.Normalize(all), err
}

// eachVirtual visits the virtual servers. local says that one is at an address of
// the node, and bound that it is at an address bound to the dummy link.
func eachVirtual(link netlink.Link, visit func(c client, virtual service.Address, local, bound bool) error) error {
	c, err := newClient()
	if errors.Is(err, errAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	local, bound, err := addresses(link)
	if err != nil {
		return err
	}
	virtuals, err := c.services()
	for _, virtual := range virtuals {
		err = errors.Join(err, visit(c, virtual, containsIP(local, virtual.IP), containsIP(bound, virtual.IP)))
	}
	return err
}
