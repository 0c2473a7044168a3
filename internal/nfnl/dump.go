package nfnl

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"golang.org/x/sys/unix"
)

// dump visits the objects of one kind until visit returns false.
func dump(ctx context.Context, kind uint16, family uint8, filter Attributes, visit func(family uint8, object Attributes) bool) error {
	var c Conn // a new one, since only closing the socket ends a dump early
	defer c.Close()
	err := c.Request(unix.NFNL_SUBSYS_NFTABLES<<8|kind, unix.NLM_F_DUMP, family, filter, func(family uint8, object Attributes) bool {
		return ctx.Err() == nil && visit(family, object)
	})
	return errors.Join(err, ctx.Err())
}

// dump visits only this table's objects. A missing table, chain or set has none, and is no error.
func (t Table) dump(ctx context.Context, kind uint16, filter Attributes, visit func(Attributes) bool) error {
	filter = append(Attributes{}.Text(tableAttribute, t.Name), filter...)
	err := dump(ctx, kind, t.Family, filter, func(_ uint8, object Attributes) bool {
		return object.Find(tableAttribute).String() != t.Name || visit(object)
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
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

// State reports whether the table exists, and whether it is dormant: its chains are off their hooks.
func (t Table) State(ctx context.Context) (exists, dormant bool, err error) {
	err = t.dump(ctx, unix.NFT_MSG_GETTABLE, nil, func(object Attributes) bool {
		exists, dormant = true, object.Find(unix.NFTA_TABLE_FLAGS).Uint()&unix.NFT_TABLE_F_DORMANT != 0
		return false
	})
	return exists, dormant, err
}

// Chains returns the names of the table's chains.
func (t Table) Chains(ctx context.Context) ([]string, error) {
	return t.names(ctx, unix.NFT_MSG_GETCHAIN, unix.NFTA_CHAIN_NAME)
}

// Policies visits each chain, with whether its policy is drop.
func (t Table) Policies(ctx context.Context, visit func(chain string, drops bool)) error {
	return t.dump(ctx, unix.NFT_MSG_GETCHAIN, nil, func(chain Attributes) bool {
		visit(chain.Find(unix.NFTA_CHAIN_NAME).String(), hasDropPolicy(chain))
		return true
	})
}

// Sets returns the names of the table's sets and maps.
func (t Table) Sets(ctx context.Context) ([]string, error) {
	return t.names(ctx, unix.NFT_MSG_GETSET, unix.NFTA_SET_NAME)
}

// Packets reads the first counter in a chain.
func (t Table) Packets(ctx context.Context, chain string) (uint64, error) {
	var count Attributes
	err := t.dump(ctx, unix.NFT_MSG_GETRULE, Attributes{}.Text(unix.NFTA_RULE_CHAIN, chain), func(rule Attributes) bool {
		for name, data := range (StoredRule{expressions: rule.Find(unix.NFTA_RULE_EXPRESSIONS)}).Expressions() {
			if name == "counter" {
				count = data.Find(unix.NFTA_COUNTER_PACKETS)
			}
		}
		return count == nil
	})
	if err == nil && len(count) != 8 {
		err = fmt.Errorf("nftables table %s: chain %s has no counter", t.Name, chain)
	}
	return count.Uint(), err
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
			if userData := item.Find(unix.NFTA_SET_ELEM_USERDATA); len(userData) >= 2 && userData[0] == 0 && len(userData) >= 2+int(userData[1]) {
				e.Comment = userData[2 : 2+int(userData[1])].String()
			}
			if !visit(e) {
				return false
			}
		}
		return true
	})
}

// A BaseChain is a chain that is attached to a netfilter hook.
type BaseChain struct {
	Table Table
	Name  string
}

// DroppingChains returns the chains of every table that are on an IP hook and have the policy drop.
func DroppingChains(ctx context.Context, hook uint32) ([]BaseChain, error) {
	return baseChains(ctx, hook, hasDropPolicy)
}

// NATChains returns the chains of every table that are on an IP hook and can translate addresses.
func NATChains(ctx context.Context, hook uint32) ([]BaseChain, error) {
	return baseChains(ctx, hook, func(chain Attributes) bool { return chain.Find(unix.NFTA_CHAIN_TYPE).String() == "nat" })
}

func hasDropPolicy(chain Attributes) bool {
	const drop = 0 // NF_DROP
	policy := chain.Find(unix.NFTA_CHAIN_POLICY)
	return policy != nil && policy.Uint() == drop
}

func baseChains(ctx context.Context, hook uint32, wanted func(chain Attributes) bool) (chains []BaseChain, err error) {
	err = dump(ctx, unix.NFT_MSG_GETCHAIN, unix.NFPROTO_UNSPEC, nil, func(family uint8, chain Attributes) bool {
		isIP := family == unix.NFPROTO_INET || family == unix.NFPROTO_IPV4 || family == unix.NFPROTO_IPV6
		if number := chain.Find(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM); isIP && number != nil && number.Uint() == uint64(hook) && wanted(chain) {
			chains = append(chains, BaseChain{Table{family, chain.Find(tableAttribute).String()}, chain.Find(unix.NFTA_CHAIN_NAME).String()})
		}
		return true
	})
	return chains, err
}

// A StoredRule is a rule as the kernel reports it. It is valid only while it is being visited.
type StoredRule struct {
	Chain       string
	Handle      uint64
	expressions Attributes
}

// Expressions yields the name and the attributes of each expression.
func (r StoredRule) Expressions() iter.Seq2[string, Attributes] {
	return func(yield func(string, Attributes) bool) {
		for _, expression := range r.expressions.All() {
			if !yield(expression.Find(unix.NFTA_EXPR_NAME).String(), expression.Find(unix.NFTA_EXPR_DATA)) {
				return
			}
		}
	}
}

// StoredRules visits the rules of one chain or, with no name, of all.
func (t Table) StoredRules(ctx context.Context, chain string, visit func(StoredRule)) error {
	var filter Attributes
	if chain != "" {
		filter = filter.Text(unix.NFTA_RULE_CHAIN, chain)
	}
	return t.dump(ctx, unix.NFT_MSG_GETRULE, filter, func(rule Attributes) bool {
		visit(StoredRule{rule.Find(unix.NFTA_RULE_CHAIN).String(), rule.Find(unix.NFTA_RULE_HANDLE).Uint(), rule.Find(unix.NFTA_RULE_EXPRESSIONS)})
		return true
	})
}

// A RuleSummary lists the chain, the map and the constants that one rule refers to.
type RuleSummary struct {
	Chain string
	// Next is the chain that it goes to, and Map the map that it takes a value from.
	Next, Map string
	// Constants are the values that it loads.
	Constants []string
}

// Rules visits a summary of each of the table's rules.
func (t Table) Rules(ctx context.Context, visit func(RuleSummary)) error {
	return t.StoredRules(ctx, "", func(rule StoredRule) {
		summary := RuleSummary{Chain: rule.Chain}
		for name, data := range rule.Expressions() {
			switch name {
			case "lookup":
				if data.Find(unix.NFTA_LOOKUP_DREG) != nil {
					summary.Map = data.Find(unix.NFTA_LOOKUP_SET).String()
				}
			case "immediate":
				summary.Next = data.Find(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CHAIN).String()
				if value := data.Find(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE); value != nil {
					summary.Constants = append(summary.Constants, string([]byte(value)))
				}
			}
		}
		visit(summary)
	})
}
