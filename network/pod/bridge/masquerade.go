package bridge

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"keelson/internal/nfnl"
)

const (
	tableName = "keelson-pods"
	// priority is after every proxy's and portmap's source translation, so that those decide first.
	priority = 110
	register = unix.NFT_REG_1
)

// A table masquerades what this node's pods send out of the cluster.
type table struct {
	conn nfnl.Conn
	// cluster holds the installed pod ranges, the node's own first. verified is the generation of the nftables ruleset
	// in which the table was last found intact.
	cluster  []netip.Prefix
	verified uint32
}

// A masquerade is the table's content.
type masquerade struct {
	sets     []nfnl.Set
	elements []nfnl.Element
	rules    []nfnl.Rule
}

// newMasquerade uses one set for each prefix length, so that the cost of a connection does not grow with the cluster.
func newMasquerade(own, cluster []netip.Prefix) (m masquerade) {
	for _, pods := range own {
		family, source, destination, field := byte(unix.NFPROTO_IPV4), uint32(12), uint32(16), nfnl.IPv4Field()
		name, group := "v4", netip.MustParsePrefix("224.0.0.0/3") // multicast and broadcast
		if pods.Addr().Is6() {
			family, source, destination, field = unix.NFPROTO_IPV6, 8, 24, nfnl.IPv6Field()
			name, group = "v6", netip.MustParsePrefix("ff00::/8")
		}
		inFamily := nfnl.Rule{&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: register}, &expr.Cmp{Register: register, Data: []byte{family}}}
		rule := slices.Concat(inFamily, within(source, expr.CmpOpEq, pods), within(destination, expr.CmpOpNeq, group))
		for _, unmasqueraded := range cluster {
			if unmasqueraded.Addr().Is4() != pods.Addr().Is4() {
				continue
			}
			set := fmt.Sprintf("%s-pods-%d", name, unmasqueraded.Bits())
			if !slices.ContainsFunc(m.sets, func(s nfnl.Set) bool { return s.Name == set }) {
				m.sets = append(m.sets, nfnl.Set{Name: set, Key: []nfnl.Field{field}})
				m.rules = append(m.rules, slices.Concat(inFamily, loadMasked(destination, unmasqueraded),
					nfnl.Rule{&expr.Lookup{SourceRegister: register, SetName: set}, &expr.Verdict{Kind: expr.VerdictAccept}}))
			}
			m.elements = append(m.elements, nfnl.Element{Set: set, Key: string(unmasqueraded.Addr().AsSlice())})
		}
		// Ports in sequence make simultaneous connections collide.
		m.rules = append(m.rules, append(rule, &expr.Masq{FullyRandom: true}))
	}
	return m
}

// loadMasked loads an address from the packet, masked to the length of a prefix.
func loadMasked(offset uint32, prefix netip.Prefix) nfnl.Rule {
	mask := net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())
	size := uint32(len(mask))
	return nfnl.Rule{
		&expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: size},
		&expr.Bitwise{SourceRegister: register, DestRegister: register, Len: size, Mask: mask, Xor: make([]byte, size)},
	}
}

func within(offset uint32, op expr.CmpOp, prefix netip.Prefix) nfnl.Rule {
	return append(loadMasked(offset, prefix), &expr.Cmp{Op: op, Register: register, Data: prefix.Addr().AsSlice()})
}

// ensure replaces the table, in one transaction, if the ranges are new or someone has damaged it.
func (t *table) ensure(ctx context.Context, own, cluster []netip.Prefix) error {
	generation, err := t.conn.Generation()
	same := slices.Equal(cluster, t.cluster)
	if err != nil || same && generation == t.verified {
		return err
	}
	m, tx := newMasquerade(own, cluster), &nfnl.Transaction{Table: nfnl.Table{Family: unix.NFPROTO_INET, Name: tableName}}
	if same && m.isInstalled(ctx, tx.Table) {
		t.verified = generation
		return nil
	}
	tx.AddTable() // so that there is one to delete
	tx.DeleteTable()
	tx.AddTable()
	for _, set := range m.sets {
		tx.AddSet(set)
	}
	elements := nfnl.Elements{}
	for _, element := range m.elements {
		elements.Add(element)
	}
	tx.AddElements(elements)
	tx.AddChain(nfnl.Chain{Name: "postrouting", Type: "nat", Hook: unix.NF_INET_POST_ROUTING, Priority: priority, Rules: m.rules})
	if err := t.conn.Commit(ctx, tx); err != nil {
		return fmt.Errorf("nftables table inet %s: %w", tableName, err)
	}
	t.cluster = cluster
	return nil
}

func (t *table) remove(ctx context.Context) error {
	tx := &nfnl.Transaction{Table: nfnl.Table{Family: unix.NFPROTO_INET, Name: tableName}}
	t.cluster = nil
	if exists, _, err := tx.Table.State(ctx); err != nil || !exists {
		return err
	}
	tx.DeleteTable()
	return t.conn.Commit(ctx, tx)
}

// isInstalled reports whether the kernel's table is not dormant, and has the expected number of rules and elements.
func (m masquerade) isInstalled(ctx context.Context, table nfnl.Table) bool {
	var rules, elements int
	if _, dormant, err := table.State(ctx); err != nil || dormant || table.Rules(ctx, func(nfnl.RuleSummary) { rules++ }) != nil {
		return false
	}
	for _, set := range m.sets {
		if table.Elements(ctx, set.Name, func(nfnl.Element) bool { elements++; return true }) != nil {
			return false
		}
	}
	return rules == len(m.rules) && elements == len(m.elements)
}
