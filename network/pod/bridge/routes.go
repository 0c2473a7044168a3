package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// routeProtocol marks Keelson's routes. Neither the kernel nor iproute2 assigns this number.
const routeProtocol = 107

func installedRoutes() (routes []peer, err error) {
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		err := netlink.RouteListFilteredIter(family, &netlink.Route{Protocol: routeProtocol}, netlink.RT_FILTER_PROTOCOL, func(r netlink.Route) bool {
			// A kernel without IPv6 answers with the routes of all families.
			if pods, err := netip.ParsePrefix(r.Dst.String()); err == nil && pods.Addr().Is4() == (family == netlink.FAMILY_V4) {
				via, _ := netip.AddrFromSlice(r.Gw)
				routes = append(routes, peer{pods: pods, via: via.Unmap()})
			}
			return true
		})
		if err != nil {
			return nil, fmt.Errorf("list the routes: %w", err)
		}
	}
	return routes, nil
}

func (p peer) route() *netlink.Route {
	pods := &net.IPNet{IP: p.pods.Addr().AsSlice(), Mask: net.CIDRMask(p.pods.Bits(), p.pods.Addr().BitLen())}
	return &netlink.Route{Dst: pods, Gw: p.via.AsSlice(), Protocol: routeProtocol}
}

// setRoutes turns the installed routes into the wanted ones. One node's failure does not stop the rest.
func setRoutes(installed, wanted []peer) error {
	var failures []error
	missing := map[netip.Prefix]netip.Addr{}
	for _, p := range wanted {
		missing[p.pods] = p.via
	}
	for _, p := range installed {
		if via, ok := missing[p.pods]; ok && via == p.via {
			delete(missing, p.pods)
		} else if err := netlink.RouteDel(p.route()); err != nil && !errors.Is(err, unix.ESRCH) {
			failures = append(failures, fmt.Errorf("remove the route to %s: %w", p.pods, err))
		}
	}
	for _, p := range wanted {
		if _, ok := missing[p.pods]; !ok {
			continue
		}
		if err := p.add(); err != nil {
			failures = append(failures, fmt.Errorf("route to %s on node %s: %w", p.pods, p.node, err))
		}
	}
	return errors.Join(failures...)
}

// add never replaces a route, since one that already exists is not Keelson's.
func (p peer) add() error {
	if !p.via.IsValid() {
		return errors.New("the Node has no InternalIP of that family")
	}
	switch err := netlink.RouteAdd(p.route()); {
	case errors.Is(err, unix.EEXIST):
		return errors.New("someone else has made one, which is left alone")
	case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH):
		return fmt.Errorf("%s is not on a network that this node is on", p.via)
	default:
		return err
	}
}
