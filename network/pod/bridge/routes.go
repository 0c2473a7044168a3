package bridge

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// A peer is one pod range of another node.
type peer struct {
	node string
	pods netip.Prefix
	// via is the node's address in that family, and invalid if it has none.
	via netip.Addr
}

func newNodeCache(source kube.Source[*v1.NodeList], changed wake.Signal) *kube.Cache[*v1.Node] {
	var forbidden sync.Once
	return kube.NewCache(source, kube.CacheOptions[*v1.Node]{
		Trim: trim,
		OnChange: func(before, after *v1.Node) {
			if before == nil || after == nil || !slices.Equal(before.Spec.PodCIDRs, after.Spec.PodCIDRs) ||
				!slices.Equal(before.Status.Addresses, after.Status.Addresses) {
				changed.Send()
			}
		},
		OnError: func(err error) {
			if apierrors.IsForbidden(err) {
				forbidden.Do(func() {
					slog.Warn("Routes to other nodes' pods need list and watch on Nodes: apply deploy/bridge-rbac.yaml", "err", err)
				})
			}
		},
	})
}

func trim(node *v1.Node) {
	*node = v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, UID: node.UID, ResourceVersion: node.ResourceVersion},
		Spec:       v1.NodeSpec{PodCIDRs: node.Spec.PodCIDRs},
		Status: v1.NodeStatus{Addresses: slices.DeleteFunc(node.Status.Addresses, func(a v1.NodeAddress) bool {
			return a.Type != v1.NodeInternalIP
		})},
	}
}

// peersOf returns the other nodes' ranges in the families of this node's own. It leaves out a range
// that would capture this node's pods or addresses. Of two nodes with one range, the first by name has it.
func peersOf(nodes []*v1.Node, self string, own []netip.Prefix, ips []netip.Addr) (peers []peer) {
	slices.SortFunc(nodes, func(a, b *v1.Node) int { return strings.Compare(a.Name, b.Name) })
	taken := map[netip.Prefix]bool{}
	for _, node := range nodes {
		for _, pods := range parseAll(node.Spec.PodCIDRs, parsePrefix) {
			is4 := pods.Addr().Is4()
			if node.Name == self || taken[pods] || slices.ContainsFunc(own, pods.Overlaps) || slices.ContainsFunc(ips, pods.Contains) ||
				!slices.ContainsFunc(own, func(p netip.Prefix) bool { return p.Addr().Is4() == is4 }) {
				continue
			}
			p := peer{node: node.Name, pods: pods}
			for _, address := range node.Status.Addresses {
				if ip, err := netip.ParseAddr(address.Address); err == nil && ip.Is4() == is4 && !p.via.IsValid() {
					p.via = ip
				}
			}
			taken[pods], peers = true, append(peers, p)
		}
	}
	return peers
}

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
