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

// Read outlines a table.
func (t *Tool) Read(ctx context.Context, name string) (*Table, error) {
	table := &Table{Chains: map[string]Digest{}}
	err := t.Scan(ctx, name, func(chain, rule string) {
		if rule == "" {
			table.Chains[chain] = Empty
			return
		}
		table.Chains[chain] = table.Chains[chain].With(rule)
		target, _ := Target(rule)
		if _, isChain := table.Chains[target]; isChain {
			jump := Jump{From: chain, To: target}
			if IsBuiltIn(chain) {
				jump.Rule = rule
			}
			table.Jumps = append(table.Jumps, jump)
		}
	})
	return table, err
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
