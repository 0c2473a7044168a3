package conntrack

import (
	"cmp"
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

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// These are from linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_netlink.c. Kernels before 5.8 ignore the
// filter, and send the other protocols' entries too.
const (
	ctaFilter          = 25
	ctaFilterOrigFlags = 1
	filterByProtocol   = 1 << 3
	ctnetlink          = unix.NFNL_SUBSYS_CTNETLINK << 8
)

// deleteUDP deletes the UDP flows for which isStale is true. Its memory use does not depend on the size of the table,
// or on the number of deletions.
func deleteUDP(ctx context.Context, family ipfamily.Family, isStale func(flow) bool) (deleted int, err error) {
	var dump, deletions nfnl.Conn
	defer dump.Close()
	defer deletions.Close()
	var none, identity nfnl.Attributes
	filter := none.Nested(nl.CTA_TUPLE_ORIG, none.Nested(nl.CTA_TUPLE_PROTO, none.Bytes(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_UDP}))).
		Nested(ctaFilter, none.Bytes(ctaFilterOrigFlags, nl.Uint32Attr(filterByProtocol)))
	var deleteErr error
	err = dump.Request(ctnetlink|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, family.AF(), filter, func(_ uint8, entry nfnl.Attributes) bool {
		f, isUDP := parseFlow(entry)
		if !isUDP || !isStale(f) {
			return ctx.Err() == nil
		}
		// Without the tuple, the request would empty the whole table.
		identity = identity[:0].Nested(nl.CTA_TUPLE_ORIG, entry.Find(nl.CTA_TUPLE_ORIG))
		for _, kind := range []uint16{nl.CTA_ZONE, nl.CTA_ID} {
			if value := entry.Find(kind); value != nil {
				identity = identity.Bytes(kind, value)
			}
		}
		if err := deletions.Request(ctnetlink|nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, family.AF(), identity, nil); err == nil {
			deleted++
		} else if !errors.Is(err, unix.ENOENT) {
			deleteErr = fmt.Errorf("delete the flow to %s: %w", f.destination, err)
		}
		return deleteErr == nil && ctx.Err() == nil
	})
	if err = cmp.Or(err, deleteErr, ctx.Err()); err != nil {
		return deleted, fmt.Errorf("go through the %s conntrack table: %w", family, err)
	}
	return deleted, nil
}

// parseFlow allocates nothing, unlike the netlink library's parsers: a dump can have a million entries.
func parseFlow(entry nfnl.Attributes) (f flow, isUDP bool) {
	original, reply := entry.Find(nl.CTA_TUPLE_ORIG), entry.Find(nl.CTA_TUPLE_REPLY)
	protocol := original.Find(nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM)
	if len(protocol) != 1 || protocol[0] != unix.IPPROTO_UDP {
		return flow{}, false
	}
	f.destination = tupleEnd(original, nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	f.replier = tupleEnd(reply, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	return f, f.destination.IsValid() && f.replier.IsValid()
}

func tupleEnd(tuple nfnl.Attributes, v4, v6, port uint16) netip.AddrPort {
	addresses := tuple.Find(nl.CTA_TUPLE_IP)
	ip, ok := netip.AddrFromSlice(addresses.Find(v4))
	if !ok {
		ip, _ = netip.AddrFromSlice(addresses.Find(v6))
	}
	number := tuple.Find(nl.CTA_TUPLE_PROTO, port)
	if len(number) != 2 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(number))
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
