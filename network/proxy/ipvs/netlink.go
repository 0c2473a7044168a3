package ipvs

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// Commands and attributes, from linux/ip_vs.h.
const (
	newService, setService, deleteService, getService = 1, 2, 3, 4
	newServer, setServer, deleteServer, getServer     = 5, 6, 7, 8
	setTimeouts                                       = 12

	serviceAttribute, serverAttribute        = 1, 2
	tcpTimeout, tcpFinTimeout, udpTimeout    = 4, 5, 6
	serviceFamily, serviceProtocol           = 1, 2
	serviceIP, servicePort                   = 3, 4
	serviceScheduler, serviceFlags           = 6, 7
	servicePersistence, serviceNetmask       = 8, 9
	serverIP, serverPort                     = 1, 2
	serverMethod, serverWeight               = 3, 4
	serverUpperLimit, serverLowerLimit       = 5, 6
	serverActiveConns, serverInactiveConns   = 7, 8
	hashFallsBack, hashIncludesPort, natMode = 0x8, 0x10, 0
)

var errAbsent = errors.New("the kernel has no IPVS (CONFIG_IP_VS, module ip_vs; its netlink interface is in Linux 2.6.28)")

// A client talks to IPVS through generic netlink, in the caller's network namespace.
type client struct{ family uint16 }

// A realServer is one backend of a virtual server.
type realServer struct {
	address             netip.AddrPort
	weight, connections uint32
}

// newClient returns errAbsent unless the ip_vs module is loaded.
func newClient() (client, error) {
	replies, err := client{unix.GENL_ID_CTRL}.call(unix.CTRL_CMD_GETFAMILY, 0, nfnl.Attributes{}.Text(unix.CTRL_ATTR_FAMILY_NAME, "IPVS"))
	if errors.Is(err, unix.ENOENT) {
		return client{}, errAbsent
	} else if err != nil {
		return client{}, fmt.Errorf("look for IPVS: %w", err)
	}
	return client{binary.NativeEndian.Uint16(replies[0].Find(unix.CTRL_ATTR_FAMILY_ID))}, nil
}

// loadModule is newClient, but first loads the module if need be. The kernel does not load it on demand.
func loadModule(ctx context.Context) (client, error) {
	if c, err := newClient(); !errors.Is(err, errAbsent) {
		return c, err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if out, err := exec.CommandContext(ctx, "modprobe", "ip_vs").CombinedOutput(); err != nil {
		return client{}, fmt.Errorf("%w: modprobe: %w: %q", errAbsent, err, out)
	}
	return newClient()
}

func (c client) call(command uint8, flags int, attributes nfnl.Attributes) ([]nfnl.Attributes, error) {
	request := nl.NewNetlinkRequest(int(c.family), flags)
	request.AddRawData(append([]byte{command, 1, 0, 0}, attributes...))
	messages, err := request.Execute(unix.NETLINK_GENERIC, 0)
	var replies []nfnl.Attributes
	for _, m := range messages {
		replies = append(replies, m[unix.GENL_HDRLEN:])
	}
	return replies, err
}

func (c client) do(command uint8, attributes nfnl.Attributes) error {
	_, err := c.call(command, unix.NLM_F_ACK, attributes)
	return err
}

// services returns the virtual servers, except those that match on a firewall mark.
func (c client) services() ([]service.Address, error) {
	replies, err := c.call(getService, unix.NLM_F_DUMP, nil)
	if err != nil {
		return nil, fmt.Errorf("list IPVS services: %w", err)
	}
	var all []service.Address
	for _, reply := range replies {
		if s := reply.Find(serviceAttribute); s.Find(serviceIP) != nil {
			at := parseAddrPort(s.Find(serviceIP), s.Find(servicePort), binary.NativeEndian.Uint16(s.Find(serviceFamily)) == unix.AF_INET)
			all = append(all, service.AddressOf(at, service.Protocol(binary.NativeEndian.Uint16(s.Find(serviceProtocol)))))
		}
	}
	return all, nil
}

// checkService returns an error if a virtual server does not exist.
func (c client) checkService(virtual service.Address) error {
	_, err := c.call(getService, 0, serviceRef(virtual))
	if errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("IPVS service %s was deleted", virtual)
	}
	return err
}

var errScheduler = errors.New("the kernel lacks the IPVS scheduler")

// putService adds a virtual server, or with setService brings one up to date.
func (c client) putService(command uint8, virtual service.Address, scheduler string) error {
	// Without falling back, a hash that lands on a draining server refuses the client.
	flags := map[string]uint32{"sh": hashFallsBack, "mh": hashFallsBack | hashIncludesPort}[scheduler]
	netmask := ^uint32(0)
	if virtual.Family() == ipfamily.IPv6 {
		netmask = 128
	}
	err := c.do(command, nfnl.Attributes{}.Nested(serviceAttribute, serviceIdentity(virtual).Text(serviceScheduler, scheduler).
		Bytes(serviceFlags, append(u32(flags), u32(^uint32(0))...)).Bytes(servicePersistence, u32(0)).Bytes(serviceNetmask, u32(netmask))))
	if errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("ipvs.scheduler: %w %q", errScheduler, scheduler)
	}
	return err
}

func (c client) deleteService(virtual service.Address) error {
	if err := c.do(deleteService, serviceRef(virtual)); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("delete IPVS service %s: %w", virtual, err)
	}
	return nil
}

// servers returns the real servers of a virtual server, or none if it does not exist.
func (c client) servers(virtual service.Address) ([]realServer, error) {
	replies, err := c.call(getServer, unix.NLM_F_DUMP, serviceRef(virtual))
	if err != nil {
		return nil, fmt.Errorf("list the servers of %s: %w", virtual, err)
	}
	var all []realServer
	for _, reply := range replies {
		s := reply.Find(serverAttribute)
		number := func(kind uint16) uint32 { return binary.NativeEndian.Uint32(s.Find(kind)) }
		all = append(all, realServer{
			parseAddrPort(s.Find(serverIP), s.Find(serverPort), virtual.IP.Is4()),
			number(serverWeight), number(serverActiveConns) + number(serverInactiveConns),
		})
	}
	return all, nil
}

func (c client) apply(virtual service.Address, s step) error {
	attributes := nfnl.Attributes{}.Bytes(serverIP, ipBytes(s.address.Addr())).Bytes(serverPort, nl.BEUint16Attr(s.address.Port())).
		Bytes(serverMethod, u32(natMode)).Bytes(serverWeight, u32(s.weight)).Bytes(serverUpperLimit, u32(0)).Bytes(serverLowerLimit, u32(0))
	if err := c.do(s.command, serviceRef(virtual).Nested(serverAttribute, attributes)); err != nil {
		return fmt.Errorf("change server %s of %s: %w", s.address, virtual, err)
	}
	return nil
}

// setTimeouts sets the connection timeouts. The kernel ignores those that are zero.
func (c client) setTimeouts(s service.IPVSSettings) error {
	seconds := func(d time.Duration) []byte { return u32(uint32(d / time.Second)) }
	err := c.do(setTimeouts, nfnl.Attributes{}.Bytes(tcpTimeout, seconds(s.TCPTimeout)).
		Bytes(tcpFinTimeout, seconds(s.TCPFinTimeout)).Bytes(udpTimeout, seconds(s.UDPTimeout)))
	if err != nil {
		return fmt.Errorf("set the IPVS timeouts: %w", err)
	}
	return nil
}

func serviceIdentity(virtual service.Address) nfnl.Attributes {
	return nfnl.Attributes{}.Bytes(serviceFamily, nl.Uint16Attr(uint16(virtual.Family().AF()))).
		Bytes(serviceProtocol, nl.Uint16Attr(uint16(virtual.Protocol))).
		Bytes(serviceIP, ipBytes(virtual.IP)).Bytes(servicePort, nl.BEUint16Attr(virtual.Port))
}

func serviceRef(virtual service.Address) nfnl.Attributes {
	return nfnl.Attributes{}.Nested(serviceAttribute, serviceIdentity(virtual))
}

func u32(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

// ipBytes returns a union nf_inet_addr.
func ipBytes(ip netip.Addr) []byte { return append(ip.AsSlice(), make([]byte, 16-ip.BitLen()/8)...) }

func parseAddrPort(union, port []byte, is4 bool) netip.AddrPort {
	if is4 {
		union = union[:4]
	}
	ip, _ := netip.AddrFromSlice(union)
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(port))
}
