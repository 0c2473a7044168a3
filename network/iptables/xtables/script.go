package xtables

import "bytes"

// A Script is input for iptables-restore: transactions that are applied in order.
type Script struct {
	text    bytes.Buffer
	commits uint32
}

// A Transaction is an atomic change to one table.
type Transaction struct {
	chains, rules, deletions bytes.Buffer
}

// Write creates a chain, or replaces its rules.
func (t *Transaction) Write(chain string, rules ...string) {
	line(&t.chains, ":", chain, " - [0:0]")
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

// DeleteRule removes one rule, given as iptables prints it.
func (t *Transaction) DeleteRule(chain, rule string) { line(&t.rules, "-D ", chain, " ", rule) }

// Add appends a transaction on a table, unless it is empty.
func (s *Script) Add(table string, t *Transaction) {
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
