package ipvs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// linkName is the link that holds Services' addresses, since IPVS sees only
	// packets that are for the node. CNIs and MetalLB know it by this name.
	linkName = "kube-ipvs0"
	// linkAlias tells the link from one that kube-proxy made.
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

// addresses returns, sorted, the node's own addresses and those that the link holds.
func addresses(link netlink.Link) (own, held []netip.Addr, err error) {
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
			held = append(held, ip)
		default:
			own = append(own, ip)
		}
	}
	slices.SortFunc(own, netip.Addr.Compare)
	slices.SortFunc(held, netip.Addr.Compare)
	return slices.Compact(own), held, nil
}

func has(sorted []netip.Addr, ip netip.Addr) bool {
	_, found := slices.BinarySearchFunc(sorted, ip, netip.Addr.Compare)
	return found
}

func single(ip netip.Addr) *netlink.Addr {
	return &netlink.Addr{
		IPNet: &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(ip.BitLen(), ip.BitLen())},
		Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE,
	}
}

func bind(link netlink.Link, ip netip.Addr) error {
	if err := netlink.AddrAdd(link, single(ip)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add %s to %s: %w", ip, linkName, err)
	}
	return nil
}

func unbind(link netlink.Link, ip netip.Addr) error {
	if err := netlink.AddrDel(link, single(ip)); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove %s from %s: %w", ip, linkName, err)
	}
	return nil
}

// An addressWatch spares its owner from listing thousands of addresses that have not changed.
type addressWatch struct{ socket *os.File }

func watchAddresses() (addressWatch, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return addressWatch{}, err
	}
	w := addressWatch{os.NewFile(uintptr(fd), "netlink")}
	return w, unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR})
}

// changed reports whether any address has come or gone since it was last called.
func (w addressWatch) changed() (changed bool) {
	defer runtime.KeepAlive(w.socket)
	for {
		_, _, err := unix.Recvfrom(int(w.socket.Fd()), make([]byte, 1), unix.MSG_DONTWAIT)
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return changed || !errors.Is(err, unix.EAGAIN)
		}
		changed = true
	}
}
