package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const (
	// linkName is the dummy link to which Services' addresses are bound, since IPVS sees only
	// packets that are addressed to the node. CNI plugins and MetalLB know it by this name.
	linkName = "kube-ipvs0"
	// linkAlias distinguishes the link from one that kube-proxy made.
	linkAlias = "keelson"
)

// findLink returns nil if the link is not there.
func findLink() (netlink.Link, error) {
	link, err := netlink.LinkByName(linkName)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil, nil
	}
	return link, err
}

func ensureLink() (netlink.Link, error) {
	attributes := netlink.NewLinkAttrs()
	attributes.Name = linkName
	if err := netlink.LinkAdd(&netlink.Dummy{LinkAttrs: attributes}); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("add the dummy link %s (CONFIG_DUMMY): %w", linkName, err)
	}
	link, err := netlink.LinkByName(linkName)
	if err != nil {
		return nil, err
	}
	return link, netlink.LinkSetAlias(link, linkAlias)
}

// addresses returns, sorted, the node's own addresses and those bound to the dummy link.
func addresses(link netlink.Link) (local, bound []netip.Addr, err error) {
	all, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for try := 0; errors.Is(err, netlink.ErrDumpInterrupted) && try < 10; try++ {
		all, err = netlink.AddrList(nil, netlink.FAMILY_ALL)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("list the node's addresses: %w", err)
	}
	for _, address := range all {
		ip, _ := netip.AddrFromSlice(address.IP)
		switch ip = ip.Unmap(); {
		case ip.IsLoopback() || ip.Is6() && ip.IsLinkLocalUnicast():
		case address.LinkIndex == link.Attrs().Index:
			bound = append(bound, ip)
		default:
			local = append(local, ip)
		}
	}
	slices.SortFunc(local, netip.Addr.Compare)
	slices.SortFunc(bound, netip.Addr.Compare)
	return slices.Compact(local), bound, nil
}

func containsIP(sorted []netip.Addr, ip netip.Addr) bool {
	_, found := slices.BinarySearchFunc(sorted, ip, netip.Addr.Compare)
	return found
}

func hostAddr(ip netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: netlink.NewIPNet(ip.AsSlice()), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}
}

func bind(link netlink.Link, ip netip.Addr) error {
	if err := netlink.AddrAdd(link, hostAddr(ip)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add %s to %s: %w", ip, linkName, err)
	}
	return nil
}

func unbind(link netlink.Link, ip netip.Addr) error {
	if err := netlink.AddrDel(link, hostAddr(ip)); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove %s from %s: %w", ip, linkName, err)
	}
	return nil
}

// drain discards the events that wait on a socket, and reports whether there were any.
func drain(events *nl.NetlinkSocket) (changed bool) {
	defer runtime.KeepAlive(events)
	for {
		_, _, err := unix.Recvfrom(events.GetFd(), make([]byte, 1), unix.MSG_DONTWAIT)
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return changed || !errors.Is(err, unix.EAGAIN)
		}
		changed = true
	}
}
