package conntrack

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"keelson/network/service"
)

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_netlink.c. Kernels
// before 5.8 ignore the filter, and send the other protocols' entries too.
const (
	ctaFilter          = 25
	ctaFilterOrigFlags = 1
	filterByProtocol   = 1 << 3
)

// deleteUDP deletes the UDP flows that doomed picks. What it allocates does not
// depend on the size of the table, or on how much of it goes.
func deleteUDP(ctx context.Context, family service.Family, doomed func(flow) bool) (deleted int, err error) {
	var dump, deletions socket
	defer dump.close()
	defer deletions.close()
	if err := errors.Join(dump.open(), deletions.open()); err != nil {
		return 0, fmt.Errorf("open a conntrack socket: %w", err)
	}
	protocol := appendAttribute(nil, nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_UDP})
	filter := appendAttribute(nil, unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, appendAttribute(nil, unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, protocol))
	filter = appendAttribute(filter, unix.NLA_F_NESTED|ctaFilter, appendAttribute(nil, ctaFilterOrigFlags, nl.Uint32Attr(filterByProtocol)))

	var identity []byte
	err = dump.ask(family, nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, filter, func(entry []byte) error {
		f, isUDP := parseFlow(entry)
		if !isUDP || !doomed(f) {
			return ctx.Err()
		}
		// Without the tuple, the request would empty the whole table.
		identity = appendAttribute(identity[:0], unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, attribute(entry, nl.CTA_TUPLE_ORIG))
		for _, kind := range []uint16{nl.CTA_ZONE, nl.CTA_ID} {
			if value := attribute(entry, kind); value != nil {
				identity = appendAttribute(identity, kind, value)
			}
		}
		if err := deletions.ask(family, nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, identity, nil); err == nil {
			deleted++
		} else if !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the flow to %s: %w", f.destination, err)
		}
		return ctx.Err()
	})
	if err != nil {
		return deleted, fmt.Errorf("go through the %s conntrack table: %w", family, err)
	}
	return deleted, nil
}

func parseFlow(entry []byte) (f flow, isUDP bool) {
	original, reply := attribute(entry, nl.CTA_TUPLE_ORIG), attribute(entry, nl.CTA_TUPLE_REPLY)
	protocol := attribute(attribute(original, nl.CTA_TUPLE_PROTO), nl.CTA_PROTO_NUM)
	if len(protocol) != 1 || protocol[0] != unix.IPPROTO_UDP {
		return flow{}, false
	}
	f.destination = tupleEnd(original, nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	f.replier = tupleEnd(reply, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	return f, f.destination.IsValid() && f.replier.IsValid()
}

func tupleEnd(tuple []byte, v4, v6, port uint16) netip.AddrPort {
	addresses := attribute(tuple, nl.CTA_TUPLE_IP)
	ip, ok := netip.AddrFromSlice(attribute(addresses, v4))
	if !ok {
		ip, _ = netip.AddrFromSlice(attribute(addresses, v6))
	}
	number := attribute(attribute(tuple, nl.CTA_TUPLE_PROTO), port)
	if len(number) != 2 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(number))
}

// attribute returns the value of a netlink attribute, or nil. Unlike the
// library's parsers it allocates nothing, and a dump can have a million entries.
func attribute(data []byte, kind uint16) []byte {
	for len(data) >= unix.SizeofNlAttr {
		length := int(binary.NativeEndian.Uint16(data))
		if length < unix.SizeofNlAttr || length > len(data) {
			return nil
		}
		if binary.NativeEndian.Uint16(data[2:])&nl.NLA_TYPE_MASK == kind {
			return data[unix.SizeofNlAttr:length]
		}
		data = data[min((length+3)&^3, len(data)):]
	}
	return nil
}

// nodeAddresses returns the node's addresses if the batch has a NodePort, so
// that a flow to the same port on another host is left alone.
func nodeAddresses(batch targets) (map[netip.Addr]bool, error) {
	found := map[netip.Addr]bool{}
	if !slices.ContainsFunc(slices.Collect(maps.Keys(batch)), service.Address.OnNode) {
		return found, nil
	}
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list the node's addresses: %w", err)
	}
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			found[prefix.Addr()] = true
		}
	}
	return found, nil
}
