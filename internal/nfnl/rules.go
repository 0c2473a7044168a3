package nfnl

import (
	"context"
	"iter"

	"golang.org/x/sys/unix"
)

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
