package xtables

import (
	"bytes"
	"strconv"
)

// A Script is input for iptables-restore: transactions that are applied in order.
type Script struct {
	text    bytes.Buffer
	commits uint32
	// stored are the rules, by table, that are deleted through netlink before the text is applied.
	stored map[string][]Jump
}

const chainSuffix = " - [0:0]"

// A Transaction is an atomic change to one table.
type Transaction struct {
	chains, rules, deletions bytes.Buffer
	stored                   []Jump
}

// Write creates a chain, or replaces its rules.
func (t *Transaction) Write(chain string, rules ...string) {
	line(&t.chains, ":", chain, chainSuffix)
	for _, rule := range rules {
		line(&t.rules, "-A ", chain, " ", rule)
	}
}

// Delete removes a chain, to which nothing may lead by the transaction's end.
func (t *Transaction) Delete(chain string) {
	t.Write(chain)
	line(&t.deletions, "-X ", chain)
}

// Prepend puts a rule first in a chain.
func (t *Transaction) Prepend(chain, rule string) { line(&t.rules, "-I ", chain, " ", rule) }

// Append puts a rule last in a built-in chain, or just before one that lets no packet go further.
func (t *Transaction) Append(kernel *Table, chain, rule string) {
	if end := kernel.ends[chain]; end > 0 {
		line(&t.rules, "-I ", chain, " ", strconv.Itoa(end), " ", rule)
	} else {
		line(&t.rules, "-A ", chain, " ", rule)
	}
}

// DeleteJump removes a rule that was read from a built-in chain.
func (t *Transaction) DeleteJump(j Jump) {
	if j.handle != 0 {
		t.stored = append(t.stored, j)
	} else {
		t.DeleteRule(j.From, j.Rule)
	}
}

// DeleteRepeats leaves one of each set of equal rules that lead from a built-in chain to another.
func (t *Transaction) DeleteRepeats(kernel *Table, from, to string) {
	last := map[string]Jump{}
	for _, j := range kernel.Jumps {
		if j.From == from && j.To == to {
			if earlier, repeated := last[j.Rule]; repeated {
				t.DeleteJump(earlier)
			}
			last[j.Rule] = j
		}
	}
}

// DeleteRule removes one rule, given as iptables prints it.
func (t *Transaction) DeleteRule(chain, rule string) { line(&t.rules, "-D ", chain, " ", rule) }

// Add appends a transaction on a table, unless it is empty.
func (s *Script) Add(table string, t *Transaction) {
	if len(t.stored) > 0 {
		if s.stored == nil {
			s.stored = map[string][]Jump{}
		}
		s.stored[table] = append(s.stored[table], t.stored...)
	}
	if t.chains.Len()+t.rules.Len() == 0 {
		return
	}
	s.text.Grow(len(table) + t.chains.Len() + t.rules.Len() + t.deletions.Len() + len("*\nCOMMIT\n"))
	line(&s.text, "*", table)
	for _, part := range []*bytes.Buffer{&t.chains, &t.rules, &t.deletions} {
		s.text.Write(part.Bytes())
	}
	line(&s.text, "COMMIT")
	s.commits++
}

func line(to *bytes.Buffer, parts ...string) {
	for _, part := range parts {
		to.WriteString(part)
	}
	to.WriteByte('\n')
}
