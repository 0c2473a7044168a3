package ipvs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

// deleteLinkAndServers deletes the dummy link, the virtual servers at its addresses, and those at
// the node's addresses that belong to one of these frontends. Other programs' virtual servers stay.
func deleteLinkAndServers(link netlink.Link, frontends map[service.Address]bool) error {
	err := eachVirtual(link, func(c client, virtual service.Address, local, bound bool) error {
		if bound || local && (frontends[virtual] || frontends[virtual.AsNodePort()]) {
			return c.deleteService(virtual)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return netlink.LinkDel(link)
}

// Cleanup removes the virtual servers, the link and the table. If kube-proxy has
// taken over the first two, they stay.
func (d *Dataplane) Cleanup(ctx context.Context) error {
	d.reset()
	nft := nftables.NewForIPVS(service.Settings{}, nil)
	link, err := findLink()
	if err != nil {
		return err
	} else if link == nil || link.Attrs().Alias != linkAlias {
		return nft.Cleanup(ctx)
	}
	sets, err := kubeProxyIPSets()
	if err != nil {
		return err
	} else if len(sets) > 0 {
		return errors.Join(netlink.LinkSetAlias(link, ""), nft.Cleanup(ctx))
	}
	listed, err := nft.ListInstalled(ctx)
	if err != nil {
		return err
	}
	frontends := map[service.Address]bool{}
	for _, l := range listed {
		frontends[l.Address] = true
	}
	if err := deleteLinkAndServers(link, frontends); err != nil {
		return err
	}
	return nft.Cleanup(ctx)
}

// RemoveStock removes kube-proxy's IP sets, and its link and virtual servers unless this back end
// has taken them over. kube-proxy's iptables rules, which use the sets, must be removed first.
func (d *Dataplane) RemoveStock(context.Context) error {
	link, err := findLink()
	if link == nil {
		return err
	}
	sets, err := kubeProxyIPSets()
	if err == nil && link.Attrs().Alias != linkAlias {
		err = deleteLinkAndServers(link, kubeProxyFrontends(sets))
	}
	if err != nil {
		return err
	}
	for _, set := range slices.CompactFunc(sets, func(a, b netlink.IPSetResult) bool { return a.SetName == b.SetName }) {
		if failure := netlink.IpsetDestroy(set.SetName); failure != nil {
			err = errors.Join(err, fmt.Errorf("destroy IP set %s: %w", set.SetName, failure))
		}
	}
	return err
}

// kubeProxyIPSets lists kube-proxy's sets. A large one comes in several consecutive parts.
func kubeProxyIPSets() ([]netlink.IPSetResult, error) {
	all, err := netlink.IpsetListAll()
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, nil // the kernel has no IP sets
	} else if err != nil {
		return nil, fmt.Errorf("list IP sets: %w", err)
	}
	return slices.DeleteFunc(all, func(set netlink.IPSetResult) bool {
		name := strings.Replace(set.SetName, "KUBE-6-", "KUBE-", 1)
		return !slices.ContainsFunc([]string{"LOOP-BACK", "CLUSTER-IP", "EXTERNAL-IP", "LOAD-BALANCER", "NODE-PORT", "HEALTH-CHECK", "IPVS-IPS"},
			func(kind string) bool { return strings.HasPrefix(name, "KUBE-"+kind) })
	}), nil
}

// kubeProxyFrontends reads from kube-proxy's sets which addresses it served.
func kubeProxyFrontends(sets []netlink.IPSetResult) map[service.Address]bool {
	frontends := map[service.Address]bool{}
	for _, set := range sets {
		if strings.Contains(set.SetName, "LOOP-BACK") || strings.Contains(set.SetName, "HEALTH-CHECK") {
			continue
		}
		// A set of NodePorts holds only port numbers. Its name gives the family and the protocol.
		family, protocol := ipfamily.IPv4, service.TCP
		if strings.HasPrefix(set.SetName, "KUBE-6-") {
			family = ipfamily.IPv6
		}
		if strings.HasSuffix(set.SetName, "UDP") {
			protocol = service.UDP
		}
		for _, entry := range set.Entries {
			if entry.Port == nil {
				continue
			}
			address := service.Address{IP: family.Any(), Port: *entry.Port, Protocol: protocol}
			if ip, ok := netip.AddrFromSlice(entry.IP); ok && entry.Protocol != nil {
				address.IP, address.Protocol = ip.Unmap(), service.Protocol(*entry.Protocol)
			}
			frontends[address] = true
		}
	}
	return frontends
}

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
