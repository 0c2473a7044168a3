package nfnl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// DeleteFlows deletes the conntrack entries that have one of the addresses, at either end and before or after
// translation. Its memory use does not depend on the size of the table.
func DeleteFlows(ctx context.Context, addresses map[netip.Addr]bool) error {
	const ctnetlink = unix.NFNL_SUBSYS_CTNETLINK << 8
	var dump, deletions Conn
	defer dump.Close()
	defer deletions.Close()
	involves := func(tuple Attributes) bool {
		for _, value := range tuple.Find(nl.CTA_TUPLE_IP).All() {
			if address, _ := netip.AddrFromSlice(value); addresses[address] {
				return true
			}
		}
		return false
	}
	var deleteErr error
	err := dump.Request(ctnetlink|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC, nil, func(family uint8, entry Attributes) bool {
		original := entry.Find(nl.CTA_TUPLE_ORIG)
		if original == nil || !involves(original) && !involves(entry.Find(nl.CTA_TUPLE_REPLY)) {
			return ctx.Err() == nil
		}
		identity := Attributes{}.Nested(nl.CTA_TUPLE_ORIG, original)
		for _, kind := range []uint16{nl.CTA_ZONE, nl.CTA_ID} {
			if value := entry.Find(kind); value != nil {
				identity = identity.Bytes(kind, value)
			}
		}
		if err := deletions.Request(ctnetlink|nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, family, identity, nil); !errors.Is(err, unix.ENOENT) {
			deleteErr = err
		}
		return deleteErr == nil && ctx.Err() == nil
	})
	if err = cmp.Or(err, deleteErr, ctx.Err()); err != nil {
		return fmt.Errorf("delete conntrack entries: %w", err)
	}
	return nil
}
