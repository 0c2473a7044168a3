package dataplanetest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// Subnets of the test network, by the number that IP takes.
const (
	PodSubnet    = 1 // this node's pods, on a bridge
	RemoteSubnet = 2 // another node's pods
	LinkSubnet   = 100
	// ServiceSubnet has no link: it is for the addresses of frontends.
	ServiceSubnet = 200
)

// IP returns an address of the test network. The node is host 1 of each subnet.
func IP(family ipfamily.Family, subnet, host byte) netip.Addr {
	if family == ipfamily.IPv4 {
		return netip.AddrFrom4([4]byte{10, subnet, 0, host})
	}
	return netip.AddrFrom16([16]byte{0: 0xfd, 1: subnet, 15: host})
}

// A Network is the test's node and all that it can reach.
type Network struct {
	// Node is where the test process itself is.
	Node *Host
	// Client, A and B are pods on the node's bridge. Remote is a pod on another node.
	Client, A, B, Remote *Host
	// Outside and Outside2 are two addresses of a machine that is no part of the cluster.
	Outside, Outside2 *Host
	// Families and Protocols are those that the kernel has.
	Families  []ipfamily.Family
	Protocols []service.Protocol

	ports atomic.Uint32
}

// A Host is an address in one of the namespaces. Each runs a server on Port.
type Host struct {
	Name           string
	subnet, number byte
	namespace      netns.NsHandle
	network        *Network
}

// IP returns the host's address.
func (h *Host) IP(family ipfamily.Family) netip.Addr { return IP(family, h.subnet, h.number) }

// Backend returns the host's server as an endpoint.
func (h *Host) Backend(family ipfamily.Family) service.Backend {
	return service.Backend{IP: h.IP(family), Port: Port, Hairpin: h.subnet != RemoteSubnet}
}

// Settings returns kube-proxy's defaults, with the network's pod CIDRs.
func Settings() service.Settings {
	return service.Settings{MasqueradeMark: 1 << 14, Pods: service.PodTraffic{
		CIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/14"), netip.MustParsePrefix("fd00::/14")},
	}}
}

// NewNetwork builds the network around a test for which InNode returned true.
// It lasts as long as that process.
func NewNetwork(t *testing.T) *Network {
	t.Helper()
	requireNode(t)
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		t.Skip("needs the br_netfilter module")
	}
	n := &Network{Families: []ipfamily.Family{ipfamily.IPv4}, Protocols: []service.Protocol{service.TCP, service.UDP}}
	if _, err := os.Stat("/proc/sys/net/ipv6"); err == nil {
		n.Families = append(n.Families, ipfamily.IPv6)
	}
	if fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_SCTP); err == nil {
		must(t, unix.Close(fd))
		n.Protocols = append(n.Protocols, service.SCTP)
	}
	t.Logf("the kernel has %v and %v", n.Families, n.Protocols)

	own, err := netns.Get()
	must(t, err)
	n.Node = &Host{Name: "node", subnet: LinkSubnet, number: 1, namespace: own, network: n}
	n.setSysctls(t, "1")
	must(t, sysctl("bridge/bridge-nf-call-iptables", "1"))
	must(t, sysctl("bridge/bridge-nf-call-ip6tables", "1"))
	// A bridge without an address of its own changes it as ports join.
	bridge := &netlink.Bridge{
		LinkAttrs:         netlink.LinkAttrs{Name: "cni0", HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 1}},
		MulticastSnooping: new(false),
	}
	must(t, netlink.LinkAdd(bridge))
	n.configure(t, bridge.Name, PodSubnet, 1)

	n.Client = n.attach(t, "client", PodSubnet, 2, bridge)
	n.A = n.attach(t, "a", PodSubnet, 3, bridge)
	n.B = n.attach(t, "b", PodSubnet, 4, bridge)
	n.Remote = n.attach(t, "remote", RemoteSubnet, 2, nil)
	n.Outside = n.attach(t, "outside", LinkSubnet, 2, nil)
	n.Outside2 = &Host{Name: "outside2", subnet: LinkSubnet, number: 3, namespace: n.Outside.namespace, network: n}
	n.Outside2.Do(func() { n.configure(t, "eth0", LinkSubnet, 3) })
	// What no rule catches goes to Remote, which forwards nothing.
	n.route(t, RemoteSubnet, 2)

	hosts := []*Host{n.Node, n.Client, n.A, n.B, n.Remote, n.Outside, n.Outside2}
	for _, family := range n.Families {
		for _, h := range hosts {
			h.serve(t, family)
		}
		// Links take a moment to pass packets.
		for _, h := range hosts {
			h.Reaches(t, service.Address{IP: n.A.IP(family), Port: Port, Protocol: service.UDP}, n.A)
		}
	}
	return n
}

// attach makes a namespace and links it to the node, through the bridge if there is one.
func (n *Network) attach(t *testing.T, name string, subnet, number byte, bridge netlink.Link) *Host {
	h := &Host{Name: name, subnet: subnet, number: number, network: n}
	n.Node.Do(func() {
		var err error
		h.namespace, err = netns.New()
		must(t, err)
		n.setSysctls(t, "0")
		must(t, netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}))
	})
	link := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "eth0", PeerNamespace: netlink.NsFd(h.namespace)}
	link.Name = name + "0"
	must(t, netlink.LinkAdd(link))
	if bridge != nil {
		must(t, netlink.LinkSetMaster(link, bridge))
		must(t, netlink.LinkSetHairpin(link, true))
		must(t, netlink.LinkSetUp(link))
	} else {
		n.configure(t, link.Name, subnet, 1)
	}
	h.Do(func() {
		n.configure(t, "eth0", subnet, number)
		n.route(t, subnet, 1)
	})
	return h
}

// setSysctls sets forwarding, and turns off what would delay or rate-limit packets in the thread's namespace.
func (n *Network) setSysctls(t *testing.T, forwarding string) {
	settings := map[string]string{
		"ipv4/ip_forward": forwarding, "ipv4/icmp_ratemask": "0",
		"ipv4/conf/all/send_redirects": "0", "ipv4/conf/default/send_redirects": "0",
		"ipv4/conf/all/rp_filter": "0", "ipv4/conf/default/rp_filter": "0", "ipv4/conf/all/route_localnet": "0",
	}
	if len(n.Families) > 1 {
		settings["ipv6/conf/all/forwarding"], settings["ipv6/icmp/ratelimit"] = forwarding, "0"
		settings["ipv6/conf/default/accept_dad"], settings["ipv6/conf/default/accept_redirects"] = "0", "0"
	}
	for name, value := range settings {
		must(t, sysctl(name, value))
	}
}

func (n *Network) configure(t *testing.T, name string, subnet, number byte) {
	link, err := netlink.LinkByName(name)
	must(t, err)
	must(t, netlink.LinkSetUp(link))
	for _, family := range n.Families {
		ip := IP(family, subnet, number)
		must(t, netlink.AddrAdd(link, &netlink.Addr{
			IPNet: &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(ip.BitLen()-8, ip.BitLen())}, Flags: unix.IFA_F_NODAD,
		}))
	}
}

func (n *Network) route(t *testing.T, subnet, gateway byte) {
	for _, family := range n.Families {
		must(t, netlink.RouteAdd(&netlink.Route{Gw: IP(family, subnet, gateway).AsSlice()}))
	}
}

func sysctl(name, value string) error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }

// Do calls f on a thread in the host's namespace. Sockets that f opens stay there.
func (h *Host) Do(f func()) {
	enter := func(h *Host) {
		if err := netns.Set(h.namespace); err != nil {
			panic(fmt.Sprintf("enter the namespace of %s: %v", h.Name, err))
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	enter(h)
	defer enter(h.network.Node)
	f()
}
