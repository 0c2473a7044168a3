package conntrack

import (
	"encoding/binary"
	"maps"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// CleanTableOf adds so many entries, takes one endpoint from a Service, and looks at what is left.
// Its callers are in another package, since dataplanetest imports this one.
func CleanTableOf(t *testing.T, family ipfamily.Family, total int) {
	// Two buffers, and small change.
	const allowed = 128 << 10
	at := func(subnet, host byte) netip.AddrPort {
		return netip.AddrPortFrom(ip(family, subnet, host), 53)
	}
	changing, other, stays, leaves := at(200, 1), at(200, 2), at(1, 1), at(1, 2)
	kinds := []struct {
		flow
		protocol byte
		stale    bool
	}{
		{flow{changing, leaves}, unix.IPPROTO_UDP, true},
		{flow{changing, changing}, unix.IPPROTO_UDP, true},
		{flow{changing, stays}, unix.IPPROTO_UDP, false},
		{flow{other, leaves}, unix.IPPROTO_UDP, false},
		{flow{changing, leaves}, unix.IPPROTO_TCP, false},
	}
	var conn nfnl.Conn
	defer conn.Close()
	others, stale, want := entries(t), 0, map[flow]int{}
	for i := range total {
		kind, client := kinds[i%len(kinds)], netip.AddrPortFrom(ip(family, 9, byte(1+i>>15)), uint16(1024+i&(1<<15-1)))
		entry := appendTuple(nil, nl.CTA_TUPLE_ORIG, kind.protocol, client, kind.destination)
		entry = appendTuple(entry, nl.CTA_TUPLE_REPLY, kind.protocol, kind.replier, client)
		entry = nfnl.Attributes.Bytes(entry, nl.CTA_TIMEOUT, binary.BigEndian.AppendUint32(nil, 3600))
		must(t, conn.Request(ctnetlink|nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK, family.AF(), entry, nil))
		if kind.stale {
			stale++
		} else if kind.protocol == unix.IPPROTO_UDP {
			want[kind.flow]++
		}
	}
	if got := entries(t) - others; got != total {
		t.Fatalf("the table has %d entries, want %d", got, total)
	}

	deleted := 0
	cleaner := NewCleaner(func(_ ipfamily.Family, count int, _ time.Duration) { deleted += count })
	cleaner.Update([]service.Frontend{{
		Address: service.Address{IP: changing.Addr(), Port: changing.Port(), Protocol: service.UDP},
		Serving: []service.Backend{{IP: stays.Addr(), Port: stays.Port()}},
	}}, nil)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	must(t, cleaner.clean(t.Context(), cleaner.pending))
	runtime.ReadMemStats(&after)
	took := after.TotalAlloc - before.TotalAlloc
	if t.Logf("%s: deleting %d of %d entries allocated %d bytes", family, deleted, total, took); took > allowed {
		t.Errorf("want at most %d bytes", allowed)
	}

	left := map[flow]int{}
	_, err := deleteUDP(t.Context(), family, func(f flow) bool { left[f]++; return false })
	must(t, err)
	if got := entries(t) - others; deleted != stale || got != total-stale || !maps.Equal(left, want) {
		t.Errorf("%d went and %d are left, of which UDP: %v; want %d, %d and %v", deleted, got, left, stale, total-stale, want)
	}
}

func appendTuple(to []byte, kind uint16, protocol byte, source, destination netip.AddrPort) []byte {
	sourceKind, destinationKind := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if source.Addr().Is6() {
		sourceKind, destinationKind = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	ips := nfnl.Attributes.Bytes(nfnl.Attributes.Bytes(nil, sourceKind, source.Addr().AsSlice()), destinationKind, destination.Addr().AsSlice())
	ports := nfnl.Attributes.Bytes(nil, nl.CTA_PROTO_NUM, []byte{protocol})
	ports = nfnl.Attributes.Bytes(ports, nl.CTA_PROTO_SRC_PORT, binary.BigEndian.AppendUint16(nil, source.Port()))
	ports = nfnl.Attributes.Bytes(ports, nl.CTA_PROTO_DST_PORT, binary.BigEndian.AppendUint16(nil, destination.Port()))
	tuple := nfnl.Attributes.Bytes(nfnl.Attributes.Bytes(nil, unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, ips), unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, ports)
	return nfnl.Attributes.Bytes(to, unix.NLA_F_NESTED|kind, tuple)
}

// entries returns the kernel's own count for the test's namespace.
func entries(t *testing.T) int {
	text, err := os.ReadFile("/" + sysctl + "count")
	if os.IsNotExist(err) {
		t.Skip("needs conntrack")
	}
	must(t, err)
	count, err := strconv.Atoi(strings.TrimSpace(string(text)))
	must(t, err)
	return count
}

func ip(family ipfamily.Family, subnet, host byte) netip.Addr {
	if family == ipfamily.IPv4 {
		return netip.AddrFrom4([4]byte{10, subnet, 0, host})
	}
	return netip.AddrFrom16([16]byte{0: 0xfd, 7: subnet, 15: host})
}
