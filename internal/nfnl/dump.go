package nfnl

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

// dump visits the table's objects of one kind until visit returns false. What is
// not there has no objects.
func (t Table) dump(ctx context.Context, kind uint16, filter Attributes, visit func(Attributes) bool) error {
	var c Conn // of its own, since only closing it ends a dump early
	defer c.Close()
	filter = append(Attributes{}.Text(tableAttribute, t.Name), filter...)
	if err := c.send(message(unix.NFNL_SUBSYS_NFTABLES<<8|kind, unix.NLM_F_DUMP, 0, t.Family, filter)); err != nil {
		return err
	}
	var refusal error
	err := c.receive(64<<10, func(reply syscall.NetlinkMessage) bool {
		if refusal = failure(reply); reply.Header.Type < unix.NLMSG_MIN_TYPE || ctx.Err() != nil {
			return false
		}
		object := Attributes(reply.Data[4:])
		return object.Find(tableAttribute).String() != t.Name || visit(object)
	})
	if err = errors.Join(err, refusal, ctx.Err()); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("read nftables table %s: %w", t.Name, err)
	}
	return nil
}

func (t Table) names(ctx context.Context, kind, attribute uint16) (names []string, err error) {
	err = t.dump(ctx, kind, nil, func(object Attributes) bool {
		names = append(names, object.Find(attribute).String())
		return true
	})
	return names, err
}

// State reports whether the table is there, and whether it has been switched off.
func (t Table) State(ctx context.Context) (exists, dormant bool, err error) {
	err = t.dump(ctx, unix.NFT_MSG_GETTABLE, nil, func(object Attributes) bool {
		flags := object.Find(unix.NFTA_TABLE_FLAGS)
		exists, dormant = true, len(flags) == 4 && flags[3]&unix.NFT_TABLE_F_DORMANT != 0
		return false
	})
	return exists, dormant, err
}

// Chains returns the names of the table's chains.
func (t Table) Chains(ctx context.Context) ([]string, error) {
	return t.names(ctx, unix.NFT_MSG_GETCHAIN, unix.NFTA_CHAIN_NAME)
}

// Sets returns the names of the table's sets and maps.
func (t Table) Sets(ctx context.Context) ([]string, error) {
	return t.names(ctx, unix.NFT_MSG_GETSET, unix.NFTA_SET_NAME)
}

// Packets reads the counter of a chain's first rule.
func (t Table) Packets(ctx context.Context, chain string) (uint64, error) {
	var count Attributes
	err := t.dump(ctx, unix.NFT_MSG_GETRULE, Attributes{}.Text(unix.NFTA_RULE_CHAIN, chain), func(rule Attributes) bool {
		for _, expression := range rule.Find(unix.NFTA_RULE_EXPRESSIONS).All() {
			if expression.Find(unix.NFTA_EXPR_NAME).String() == "counter" {
				count = expression.Find(unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS)
			}
		}
		return false
	})
	if err != nil {
		return 0, err
	} else if len(count) != 8 {
		return 0, fmt.Errorf("nftables table %s: chain %s has no counter", t.Name, chain)
	}
	return binary.BigEndian.Uint64(count), nil
}

// Elements visits a set's elements until visit returns false.
func (t Table) Elements(ctx context.Context, set string, visit func(Element) bool) error {
	return t.dump(ctx, unix.NFT_MSG_GETSETELEM, Attributes{}.Text(nameAttribute, set), func(list Attributes) bool {
		for _, item := range list.Find(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			data := item.Find(unix.NFTA_SET_ELEM_DATA)
			e := Element{
				Set:   set,
				Key:   string([]byte(item.Find(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE))),
				Value: string([]byte(data.Find(unix.NFTA_DATA_VALUE))),
				Chain: data.Find(unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CHAIN).String(),
			}
			if notes := item.Find(unix.NFTA_SET_ELEM_USERDATA); len(notes) >= 2 && notes[0] == 0 && len(notes) >= 2+int(notes[1]) {
				e.Comment = notes[2 : 2+int(notes[1])].String()
			}
			if !visit(e) {
				return false
			}
		}
		return true
	})
}
