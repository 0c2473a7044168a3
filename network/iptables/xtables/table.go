package xtables

import (
	"context"
	"net/netip"
	"slices"
	"strings"
)

// A Table is an outline of one table as the kernel has it.
type Table struct {
	// Chains has a digest of each chain, built-in ones included.
	Chains map[string]Digest
	// Jumps are the rules that lead to another chain.
	Jumps []Jump
}

// A Jump is a rule in chain From that leads to chain To.
type Jump struct {
	From, To string
	// Rule is its text, in a built-in chain only.
	Rule string
}

// Read outlines some tables, by name. It has the program print them all in one
// run, since the nft variant fetches every table from the kernel to print any.
func (t *Tool) Read(ctx context.Context, names ...string) (map[string]*Table, error) {
	tables := map[string]*Table{}
	for _, name := range names {
		tables[name] = newTable()
	}
	if t.save(ctx, func(name, chain, rule string) {
		if table := tables[name]; table != nil {
			table.add(chain, rule)
		}
	}) == nil {
		return tables, nil
	}
	// A rule that the program cannot print must not matter if it is in another table.
	for _, name := range names {
		tables[name] = newTable()
		if err := t.Scan(ctx, name, tables[name].add); err != nil {
			return nil, err
		}
	}
	return tables, nil
}

func newTable() *Table { return &Table{Chains: map[string]Digest{}} }

// add records a rule or, if that is empty, a chain.
func (t *Table) add(chain, rule string) {
	if rule == "" {
		t.Chains[chain] = Empty
		return
	}
	t.Chains[chain] = t.Chains[chain].With(rule)
	target, _ := Target(rule)
	if _, isChain := t.Chains[target]; isChain {
		jump := Jump{From: chain, To: target}
		if IsBuiltIn(chain) {
			jump.Rule = rule
		}
		t.Jumps = append(t.Jumps, jump)
	}
}

// Leads reports whether some rule in one chain leads to another.
func (t *Table) Leads(from, to string) bool {
	return slices.ContainsFunc(t.Jumps, func(j Jump) bool { return j.From == from && j.To == to })
}

// IsBuiltIn reports whether a chain is one of the kernel's own.
func IsBuiltIn(chain string) bool {
	switch chain {
	case "PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING":
		return true
	}
	return false
}

// Target returns what a rule jumps or goes to and, for DNAT, the destination.
func Target(rule string) (string, netip.AddrPort) {
	at := max(strings.LastIndex(rule, " -j "), strings.LastIndex(rule, " -g ")) + 1
	if rule = rule[at:]; !strings.HasPrefix(rule, "-j ") && !strings.HasPrefix(rule, "-g ") {
		return "", netip.AddrPort{}
	}
	target, options, _ := strings.Cut(rule[len("-j "):], " ")
	var destination netip.AddrPort
	if text, ok := strings.CutPrefix(options, "--to-destination "); ok {
		destination, _ = netip.ParseAddrPort(text) // others' rules may have no port
	}
	return target, destination
}

// A Digest sums up where a chain's rules lead, in order. It ignores their
// matches, which iptables does not print as they were written.
type Digest uint64

// Empty is the digest of a chain without rules. That of an absent chain is zero.
const Empty Digest = 14695981039346656037

// With returns the digest after one more rule.
func (d Digest) With(rule string) Digest {
	target, destination := Target(rule)
	text := destination.AppendTo(append(make([]byte, 0, 96), target...))
	for _, b := range append(text, '\n') {
		d = (d ^ Digest(b)) * 1099511628211 // FNV-1a
	}
	return d
}
