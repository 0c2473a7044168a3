package xtables

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// A Table summarizes one table as it was read from the kernel.
type Table struct {
	// Chains has a digest of each chain, built-in ones included.
	Chains map[string]Digest
	// Jumps are the rules whose target is another chain.
	Jumps []Jump
	// DropPolicy has the built-in chains whose policy is DROP. RuleCounts is for built-in chains too.
	DropPolicy map[string]bool
	RuleCounts map[string]int
	// finalDrop has, for a built-in chain, the number of its first unconditional DROP or REJECT.
	finalDrop map[string]int
}

// A Jump is a rule in chain From whose target is chain To.
type Jump struct {
	From, To string
	// Rule is the text of the rule. It is set only if From is a built-in chain.
	Rule string
	// handle is set for a rule that was read through netlink. iptables cannot delete that by its text.
	handle uint64
}

func newTable() *Table {
	return &Table{Chains: map[string]Digest{}, DropPolicy: map[string]bool{}, RuleCounts: map[string]int{}, finalDrop: map[string]int{}}
}

func (t *Table) add(e entry) {
	if e.rule == "" {
		if t.Chains[e.chain] = Empty; e.dropPolicy {
			t.DropPolicy[e.chain] = true
		}
		return
	}
	t.Chains[e.chain] = t.Chains[e.chain].With(e.rule)
	target, _ := Target(e.rule)
	jump := Jump{From: e.chain, To: target}
	if IsBuiltIn(e.chain) {
		jump.Rule, jump.handle = e.rule, e.handle
		t.RuleCounts[e.chain]++
		if t.finalDrop[e.chain] == 0 && (target == "DROP" || target == "REJECT") && matchesAll.MatchString(e.rule) {
			t.finalDrop[e.chain] = t.RuleCounts[e.chain]
		}
	}
	if _, isChain := t.Chains[target]; isChain {
		t.Jumps = append(t.Jumps, jump)
	}
}

// matchesAll matches a rule that has nothing but comments before its target. A comment ends at the first space outside quotes.
var matchesAll = regexp.MustCompile(`^(-m comment --comment ("(\\.|[^"\\])*"|\\.|[^ "\\])* )*-j `)

// HasJump reports whether some rule in one chain jumps to another.
func (t *Table) HasJump(from, to string) bool {
	return slices.ContainsFunc(t.Jumps, func(j Jump) bool { return j.From == from && j.To == to })
}

var builtInChains = []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// IsBuiltIn reports whether a chain is one of the kernel's own.
func IsBuiltIn(chain string) bool { return slices.Contains(builtInChains, chain) }

// Target returns what a rule jumps or goes to and, for DNAT, the destination.
func Target(rule string) (string, netip.AddrPort) {
	at := max(strings.LastIndex(rule, " -j "), strings.LastIndex(rule, " -g ")) + 1
	if rule = rule[at:]; !strings.HasPrefix(rule, "-j ") && !strings.HasPrefix(rule, "-g ") {
		return "", netip.AddrPort{}
	}
	target, options, _ := strings.Cut(rule[len("-j "):], " ")
	var destination netip.AddrPort
	if text, ok := strings.CutPrefix(options, "--to-destination "); ok {
		destination, _ = netip.ParseAddrPort(text) // other programs' rules may have no port
	}
	return target, destination
}

// A Digest is a hash of the targets of a chain's rules, in order. It ignores their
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
