package conntrack

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"keelson/internal/nfnl"
)

// FuzzFlows checks that an entry which may be deleted has a tuple to delete it by,
// since a request without one empties the table, and that its addresses are its own.
func FuzzFlows(f *testing.F) {
	tuple := func(address, port uint16) []byte {
		protocol := nfnl.Attributes.Bytes(nfnl.Attributes.Bytes(nil, nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_UDP}), port, []byte{0, 53})
		ip := nfnl.Attributes.Bytes(nil, unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nfnl.Attributes.Bytes(nil, address, []byte{192, 0, 2, 1}))
		return nfnl.Attributes.Bytes(ip, unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, protocol)
	}
	whole := nfnl.Attributes.Bytes(nil, unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, tuple(nl.CTA_IP_V4_DST, nl.CTA_PROTO_DST_PORT))
	whole = nfnl.Attributes.Bytes(whole, unix.NLA_F_NESTED|nl.CTA_TUPLE_REPLY, tuple(nl.CTA_IP_V4_SRC, nl.CTA_PROTO_SRC_PORT))
	if found, isUDP := parseFlow(whole); !isUDP || found.destination.String() != "192.0.2.1:53" {
		f.Fatalf("the sample is read as %v", found)
	}
	for size := range len(whole) + 1 {
		f.Add([]byte(whole[:size]))
	}
	f.Fuzz(func(t *testing.T, entry []byte) {
		found, isUDP := parseFlow(entry)
		if !isUDP {
			return
		}
		original := nfnl.Attributes(entry).Find(nl.CTA_TUPLE_ORIG)
		if !bytes.Contains(original, found.destination.Addr().AsSlice()) || !bytes.Contains(original, binary.BigEndian.AppendUint16(nil, found.destination.Port())) {
			t.Fatalf("%v is not in the tuple %x", found.destination, original)
		}
	})
}
