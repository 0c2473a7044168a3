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

// List returns the table's frontends, with the real servers that take new connections.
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
	err = eachVirtual(link, func(k kernel, virtual service.Address, own, _ bool) error {
		l := index[virtual]
		if l == nil && own {
			l = index[onNode(virtual)]
		}
		if l == nil {
			return nil
		}
		servers, err := k.servers(virtual)
		for _, s := range servers {
			if s.weight > 0 {
				l.Backends = append(l.Backends, s.address)
			}
		}
		slices.SortFunc(l.Backends, netip.AddrPort.Compare)
		l.Backends = slices.Compact(l.Backends)
		return err
	})
	return all, err
}

// eachVirtual visits the virtual servers, saying whether each is at one of the
// node's own addresses, and whether at one that the link holds.
func eachVirtual(link netlink.Link, visit func(k kernel, virtual service.Address, own, held bool) error) error {
	k, err := findKernel()
	if errors.Is(err, errAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	own, held, err := addresses(link)
	if err != nil {
		return err
	}
	virtuals, err := k.services()
	for _, virtual := range virtuals {
		err = errors.Join(err, visit(k, virtual, has(own, virtual.IP), has(held, virtual.IP)))
	}
	return err
}

// dismantle deletes the link, the virtual servers at its addresses, and those at
// the node's addresses that belong to one of these frontends. Others' stay.
func dismantle(link netlink.Link, frontends map[service.Address]bool) error {
	err := eachVirtual(link, func(k kernel, virtual service.Address, own, held bool) error {
		if held || own && (frontends[virtual] || frontends[onNode(virtual)]) {
			return k.deleteService(virtual)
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
	d.forget()
	front := nftables.NewForIPVS(service.Settings{}, nil)
	link, err := findLink()
	if err != nil {
		return err
	} else if link == nil || link.Attrs().Alias != linkAlias {
		return front.Cleanup(ctx)
	}
	sets, err := stockSets()
	if err != nil {
		return err
	} else if len(sets) > 0 {
		return errors.Join(netlink.LinkSetAlias(link, ""), front.Cleanup(ctx))
	}
	listed, err := front.Stored(ctx)
	if err != nil {
		return err
	}
	frontends := map[service.Address]bool{}
	for _, l := range listed {
		frontends[l.Address] = true
	}
	if err := dismantle(link, frontends); err != nil {
		return err
	}
	return front.Cleanup(ctx)
}

// RemoveStock removes kube-proxy's IP sets, which its iptables rules must no longer
// use, and its link and virtual servers unless this back end has taken them over.
func (d *Dataplane) RemoveStock(context.Context) error {
	link, err := findLink()
	if link == nil {
		return err
	}
	sets, err := stockSets()
	if err == nil && link.Attrs().Alias != linkAlias {
		err = dismantle(link, stockFrontends(sets))
	}
	if err != nil {
		return err
	}
	for _, set := range sets {
		if failure := netlink.IpsetDestroy(set.SetName); failure != nil {
			err = errors.Join(err, fmt.Errorf("destroy IP set %s: %w", set.SetName, failure))
		}
	}
	return err
}

func stockSets() ([]netlink.IPSetResult, error) {
	all, err := netlink.IpsetListAll()
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, nil // the kernel has no IP sets
	} else if err != nil {
		return nil, fmt.Errorf("list IP sets: %w", err)
	}
	all = slices.DeleteFunc(all, func(set netlink.IPSetResult) bool {
		name := strings.Replace(set.SetName, "KUBE-6-", "KUBE-", 1)
		return !slices.ContainsFunc([]string{"LOOP-BACK", "CLUSTER-IP", "EXTERNAL-IP", "LOAD-BALANCER", "NODE-PORT", "HEALTH-CHECK", "IPVS-IPS"},
			func(kind string) bool { return strings.HasPrefix(name, "KUBE-"+kind) })
	})
	// A large set comes in several parts.
	var sets []netlink.IPSetResult
	for _, part := range all {
		if last := len(sets) - 1; last >= 0 && sets[last].SetName == part.SetName {
			sets[last].Entries = append(sets[last].Entries, part.Entries...)
		} else {
			sets = append(sets, part)
		}
	}
	return sets, nil
}

// stockFrontends reads from kube-proxy's sets which addresses it served.
func stockFrontends(sets []netlink.IPSetResult) map[service.Address]bool {
	frontends := map[service.Address]bool{}
	for _, set := range sets {
		if strings.Contains(set.SetName, "LOOP-BACK") || strings.Contains(set.SetName, "HEALTH-CHECK") {
			continue
		}
		// Sets of NodePorts hold bare numbers, and have the rest in their names.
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
