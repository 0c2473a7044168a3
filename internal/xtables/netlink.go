package xtables

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
)

// netlinkTable returns the table in which the nft variant keeps its rules.
func (t *Tool) netlinkTable(name string) nfnl.Table {
	return nfnl.Table{Family: t.Family.AF(), Name: name}
}

// dump reads a table of the nft variant through netlink: all its chains, and
// the rules of the named ones or, if none is named, all rules.
func (t *Tool) dump(ctx context.Context, name string, chains []string, visit func(entry)) error {
	table := t.netlinkTable(name)
	if err := table.Policies(ctx, func(chain string, dropPolicy bool) { visit(entry{chain: chain, dropPolicy: dropPolicy}) }); err != nil {
		return err
	}
	add := func(r nfnl.StoredRule) { visit(entry{chain: r.Chain, rule: formatRule(t.Family, r), handle: r.Handle}) }
	if chains == nil {
		// A long dump skips or repeats rules if another process changes the table meanwhile. The
		// built-in chains, which decide whether a jump is missing or duplicated, get dumps of their own.
		chains = builtInChains
		if err := table.StoredRules(ctx, "", func(r nfnl.StoredRule) {
			if !IsBuiltIn(r.Chain) {
				add(r)
			}
		}); err != nil {
			return err
		}
	}
	for _, chain := range chains {
		seen := map[uint64]bool{}
		if err := table.StoredRules(ctx, chain, func(r nfnl.StoredRule) {
			if !seen[r.Handle] {
				seen[r.Handle] = true
				add(r)
			}
		}); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tool) deleteByHandle(ctx context.Context, rules map[string][]Jump) error {
	var conn nfnl.Conn
	defer conn.Close()
	for name, jumps := range rules {
		tx := &nfnl.Transaction{Table: t.netlinkTable(name)}
		for _, j := range jumps {
			tx.DeleteRule(j.From, j.handle)
		}
		if err := conn.Commit(ctx, tx); err != nil {
			return err
		}
	}
	return nil
}

// formatRule writes, as iptables-save would, the parts of a rule that Keelson reads: an exact
// destination, protocol and port, the comment and the target. If the rule has any match,
// a hash of its expressions comes first, so that only equal rules have the same text.
func formatRule(family ipfamily.Family, rule nfnl.StoredRule) string {
	var text, target string
	var formatLoaded func(value nfnl.Attributes) string // formats a comparison with the field that the last expression loaded
	sum, matches := fnv.New64a(), false
	for name, data := range rule.Expressions() {
		formatField := formatLoaded
		formatLoaded = nil
		switch name {
		case "counter":
			continue
		case "payload":
			formatLoaded = payloadFormatter(family, data)
		case "meta":
			if data.Find(unix.NFTA_META_KEY).Uint() == unix.NFT_META_L4PROTO {
				formatLoaded = formatProtocol
			}
		case "bitwise":
			// Before 1.8.6, even a whole address is masked.
			if mask := data.Find(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE); !slices.ContainsFunc(mask, func(b byte) bool { return b != 0xff }) {
				formatLoaded = formatField
			}
		case "cmp":
			if formatField != nil && data.Find(unix.NFTA_CMP_OP).Uint() == unix.NFT_CMP_EQ {
				text += formatField(data.Find(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE))
			}
		case "match":
			text += formatMatch(data.Find(unix.NFTA_MATCH_NAME).String(), data.Find(unix.NFTA_MATCH_INFO))
		case "immediate":
			target = formatVerdict(data.Find(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT))
		case "reject":
			target = " -j REJECT"
		case "target":
			target = formatTarget(family, data.Find(unix.NFTA_TARGET_NAME).String(), data.Find(unix.NFTA_TARGET_INFO))
		}
		isComment := name == "match" && data.Find(unix.NFTA_MATCH_NAME).String() == "comment"
		matches = matches || name != "immediate" && name != "target" && name != "reject" && !isComment
		_, _ = sum.Write(data) // it cannot fail
	}
	if !matches && target != "" {
		return (text + target)[1:]
	}
	return fmt.Sprintf("%x%s%s", sum.Sum64(), text, target)
}

func payloadFormatter(family ipfamily.Family, load nfnl.Attributes) func(nfnl.Attributes) string {
	destination, protocol := uint64(16), uint64(9)
	if family == ipfamily.IPv6 {
		destination, protocol = 24, 6
	}
	switch base, offset := load.Find(unix.NFTA_PAYLOAD_BASE).Uint(), load.Find(unix.NFTA_PAYLOAD_OFFSET).Uint(); {
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 2:
		return func(value nfnl.Attributes) string { return fmt.Sprint(" --dport ", value.Uint()) }
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER && offset == protocol:
		return formatProtocol
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER && offset == destination:
		return func(value nfnl.Attributes) string {
			if ip, ok := netip.AddrFromSlice(value); ok && ipfamily.Of(ip) == family {
				return " -d " + netip.PrefixFrom(ip, ip.BitLen()).String()
			}
			return ""
		}
	}
	return nil
}

func formatProtocol(value nfnl.Attributes) string {
	names := map[uint64]string{unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_SCTP: "sctp"}
	return " -m " + cmp.Or(names[value.Uint()], fmt.Sprint(value.Uint()))
}

func formatMatch(name string, info []byte) string {
	switch {
	case name == "comment":
		comment, _, _ := strings.Cut(string(info), "\x00")
		return fmt.Sprintf(" -m comment --comment %q", strings.ReplaceAll(comment, " -", " _")) // so that Target finds no " -j " in it
	case name == "sctp" && len(info) >= 2: // struct xt_sctp_info
		return fmt.Sprint(" --dport ", binary.NativeEndian.Uint16(info))
	case (name == "tcp" || name == "udp") && len(info) >= 6: // struct xt_tcp and struct xt_udp
		return fmt.Sprint(" --dport ", binary.NativeEndian.Uint16(info[4:]))
	}
	return ""
}

func formatVerdict(verdict nfnl.Attributes) string {
	if verdict == nil {
		return ""
	}
	switch expr.VerdictKind(int32(verdict.Find(unix.NFTA_VERDICT_CODE).Uint())) {
	case expr.VerdictJump, expr.VerdictGoto:
		return " -j " + verdict.Find(unix.NFTA_VERDICT_CHAIN).String()
	case expr.VerdictAccept:
		return " -j ACCEPT"
	case expr.VerdictDrop:
		return " -j DROP"
	case expr.VerdictReturn:
		return " -j RETURN"
	}
	return ""
}

func formatTarget(family ipfamily.Family, name string, info []byte) string {
	// From revision 1 on, DNAT has a struct nf_nat_range: flags, two addresses and two ports.
	const addressAt, portAt = 4, 36
	if name != "DNAT" || len(info) < portAt+2 {
		return " -j " + name
	}
	ip, _ := netip.AddrFromSlice(info[addressAt:][:family.Any().BitLen()/8])
	return " -j DNAT --to-destination " + netip.AddrPortFrom(ip, binary.BigEndian.Uint16(info[portAt:])).String()
}
