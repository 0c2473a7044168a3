package iptables

import (
	"fmt"

	"keelson/internal/xtables"
)

// A table is the desired state of one kernel table: the chains that have been written,
// and those that are staged. A chain's text is not kept once it is written.
type table struct {
	name  string
	jumps []jump
	// appended, if set, reports whether a jump goes after other programs' rules and not before them.
	appended func(jump) bool
	written  map[string]writtenChain
	staged   map[string][]string // all rules of each changed chain; nil deletes the chain
	// total counts the rules in written, and last counts those that the last sync wrote.
	total, last int
}

// A writtenChain is what is remembered of a chain, for verify and for metrics.
type writtenChain struct {
	digest xtables.Digest
	rules  int
}

func newTable(name string, jumps []jump) *table {
	return &table{name: name, jumps: jumps, written: map[string]writtenChain{}, staged: map[string][]string{}}
}

// set stages a chain with these rules, which may be none.
func (t *table) set(chain string, rules []string) {
	if t.staged[chain] = rules; rules == nil {
		t.staged[chain] = []string{}
	}
}

func (t *table) unset(chain string) { t.staged[chain] = nil }

// takeStaged returns the transaction for all staged changes, and records them as written.
func (t *table) takeStaged() *xtables.Transaction {
	tx := &xtables.Transaction{}
	for chain, rules := range t.staged {
		t.total += len(rules) - t.written[chain].rules
		t.last += len(rules)
		if rules != nil {
			tx.WriteChain(chain, rules...)
			digest := xtables.Empty
			for _, rule := range rules {
				digest = digest.With(rule)
			}
			t.written[chain] = writtenChain{digest, len(rules)}
		} else if t.has(chain) {
			tx.DeleteChain(chain)
			delete(t.written, chain)
		}
	}
	t.staged = map[string][]string{}
	return tx
}

func (t *table) has(chain string) bool { return t.written[chain].digest != 0 }

// replace returns the transaction that turns the kernel's table into this one, of which nothing
// has been written yet. It also removes the other chains that are obsolete.
//
// The jumps are part of the transaction. If they were added one by one, a connection could be
// translated in PREROUTING before POSTROUTING masquerades, and conntrack would keep it that way.
func (t *table) replace(kernel *xtables.Table, obsolete func(chain string) bool) *xtables.Transaction {
	tx := t.takeStaged()
	for _, j := range t.jumps {
		switch {
		case kernel.HasJump(j.from, j.to):
		case t.appended != nil && t.appended(j):
			tx.Append(kernel, j.from, j.rule())
		default:
			tx.Prepend(j.from, j.rule())
		}
	}
	t.deleteDuplicateJumps(kernel, tx)
	removeChains(tx, kernel, func(chain string) bool { return !t.has(chain) && obsolete(chain) }, t.has)
	return tx
}

// deleteDuplicateJumps keeps one of each jump. Two programs that check for a jump at the same time both add it.
func (t *table) deleteDuplicateJumps(kernel *xtables.Table, tx *xtables.Transaction) {
	for _, j := range t.jumps {
		tx.DeleteDuplicateJumps(kernel, j.from, j.to)
	}
}

// verify returns an error if the kernel's table differs from what was written.
func (t *table) verify(kernel *xtables.Table) error {
	for _, j := range t.jumps {
		if !kernel.HasJump(j.from, j.to) {
			return fmt.Errorf("in table %s, %s no longer leads to %s", t.name, j.from, j.to)
		}
	}
	for chain, written := range t.written {
		if kernel.Chains[chain] != written.digest {
			return fmt.Errorf("in table %s, chain %s was changed or removed", t.name, chain)
		}
	}
	return nil
}
