package iptables

import (
	"fmt"

	"keelson/internal/xtables"
)

// A table is what one kernel table should hold, and which of its chains have
// yet to be written. A chain's text is not kept once it is written.
type table struct {
	name  string
	hooks []hook
	// comesLast, if set, says which hooks go after others' rules and not before.
	comesLast func(hook) bool
	written   map[string]outline
	staged    map[string][]string // whole chains; nil deletes one
	// total counts the rules in written, and last those that the last sync wrote.
	total, last int
}

// An outline is what is kept of a chain once it is written.
type outline struct {
	digest xtables.Digest
	rules  int
}

func newTable(name string, hooks []hook) *table {
	return &table{name: name, hooks: hooks, written: map[string]outline{}, staged: map[string][]string{}}
}

// set gives a chain its rules, which may be none.
func (t *table) set(chain string, rules []string) {
	if t.staged[chain] = rules; rules == nil {
		t.staged[chain] = []string{}
	}
}

func (t *table) unset(chain string) { t.staged[chain] = nil }

// flush returns the transaction for all that changed since the last one, and
// takes it as done.
func (t *table) flush() *xtables.Transaction {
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
			t.written[chain] = outline{digest, len(rules)}
		} else if t.has(chain) {
			tx.DeleteChain(chain)
			delete(t.written, chain)
		}
	}
	t.staged = map[string][]string{}
	return tx
}

func (t *table) has(chain string) bool { return t.written[chain].digest != 0 }

// replace returns the transaction that turns what the kernel has into this table,
// of which nothing has been written yet. Of other chains, it removes the obsolete.
func (t *table) replace(kernel *xtables.Table, obsolete func(chain string) bool) *xtables.Transaction {
	tx := t.flush()
	for _, h := range t.hooks {
		switch {
		case kernel.HasJump(h.from, h.to):
		case t.comesLast != nil && t.comesLast(h):
			tx.Append(kernel, h.from, h.rule())
		default:
			tx.Prepend(h.from, h.rule())
		}
	}
	t.deleteRepeats(kernel, tx)
	removeChains(tx, kernel, func(chain string) bool { return !t.has(chain) && obsolete(chain) }, t.has)
	return tx
}

// deleteRepeats leaves each hook once. Two programs that look for one at the same time both add it.
func (t *table) deleteRepeats(kernel *xtables.Table, tx *xtables.Transaction) {
	for _, h := range t.hooks {
		tx.DeleteDuplicateJumps(kernel, h.from, h.to)
	}
}

// verify says how the kernel's table differs from what was written.
func (t *table) verify(kernel *xtables.Table) error {
	for _, h := range t.hooks {
		if !kernel.HasJump(h.from, h.to) {
			return fmt.Errorf("in table %s, %s no longer leads to %s", t.name, h.from, h.to)
		}
	}
	for chain, written := range t.written {
		if kernel.Chains[chain] != written.digest {
			return fmt.Errorf("in table %s, chain %s was changed or removed", t.name, chain)
		}
	}
	return nil
}
