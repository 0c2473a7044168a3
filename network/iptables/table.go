package iptables

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"keelson/network/iptables/xtables"
	"keelson/network/service"
)

// A table is what one kernel table should hold, and which of its chains have
// yet to be written. Only dispatch trees keep their text once written.
type table struct {
	name    string
	hooks   []hook
	written map[string]outline
	staged  map[string][]string // whole chains; nil deletes one
	// branches are the chains of the trees: groups of rules, each under a key.
	branches map[string]map[string][]string
	touched  map[string]bool
	// total counts the rules in written, and last those that the last sync wrote.
	total, last int
}

// An outline is what is kept of a chain once it is written.
type outline struct {
	digest xtables.Digest
	rules  int
}

func newTable(name string, hooks []hook, roots ...string) *table {
	t := &table{
		name: name, hooks: hooks, written: map[string]outline{}, staged: map[string][]string{},
		branches: map[string]map[string][]string{}, touched: map[string]bool{},
	}
	for _, root := range roots {
		t.branches[root], t.touched[root] = map[string][]string{}, true
	}
	return t
}

// set gives a chain its rules. With none, the chain goes.
func (t *table) set(chain string, rules []string) { t.staged[chain] = rules }

// A path leads from the root of a tree to a leaf. A packet passes at most
// sixteen rules in each of the two chains on the way, and then only those of
// the frontends in its leaf.
type path struct {
	chains  [3]string
	matches [2]string // what takes a packet from each chain to the next
}

// addressPath sorts by the last byte of the destination, which varies the most.
func addressPath(root string, ip netip.Addr) path {
	last := ip.As16()[15]
	match := func(mask byte) string {
		if ip.Is4() {
			return fmt.Sprintf("-d 0.0.0.%d/0.0.0.%d", last&mask, mask)
		}
		return fmt.Sprintf("-d ::%x/::%x", last&mask, mask)
	}
	return path{
		chains:  [3]string{root, fmt.Sprintf("%s-%X", root, last&0xf), fmt.Sprintf("%s-%02X", root, last)},
		matches: [2]string{match(0x0f), match(0xff)},
	}
}

// portPath sorts by ranges of 256 and then 16 ports, since ports have no masks.
// The usual NodePort range spans eleven of the larger ones.
func portPath(root string, address service.Address) path {
	step := func(size uint16) (chain, match string) {
		first := address.Port &^ (size - 1)
		return fmt.Sprintf("%s-%s%d", root, address.Protocol.String()[:1], first),
			fmt.Sprintf("-p %s -m %[1]s --dport %d:%d", address.Protocol, first, first+(size-1))
	}
	wide, toWide := step(256)
	leaf, toLeaf := step(16)
	return path{chains: [3]string{root, wide + "+", leaf}, matches: [2]string{toWide, toLeaf}}
}

// put sets the rules under a key in a leaf. Branches exist only while they lead to rules.
func (t *table) put(p path, key string, rules []string) {
	for depth := len(p.chains) - 1; depth >= 0; depth-- {
		chain := p.chains[depth]
		branch := t.branches[chain]
		if slices.Equal(branch[key], rules) {
			return
		}
		t.touched[chain] = true
		if branch == nil {
			branch = map[string][]string{}
			t.branches[chain] = branch
		}
		if len(rules) > 0 {
			branch[key] = rules
		} else {
			delete(branch, key)
		}
		if depth == 0 {
			return
		}
		key, rules = chain, []string{p.matches[depth-1] + " -g " + chain}
		if len(branch) == 0 {
			delete(t.branches, chain)
			rules = nil
		}
	}
}

// flush returns the transaction for all that changed since the last one, and
// takes it as done.
func (t *table) flush() *xtables.Transaction {
	tx := &xtables.Transaction{}
	write := func(chain string, rules []string, exists bool) {
		t.total += len(rules) - t.written[chain].rules
		t.last += len(rules)
		if exists {
			tx.Write(chain, rules...)
			digest := xtables.Empty
			for _, rule := range rules {
				digest = digest.With(rule)
			}
			t.written[chain] = outline{digest, len(rules)}
		} else if _, had := t.written[chain]; had {
			tx.Delete(chain)
			delete(t.written, chain)
		}
	}
	for chain, rules := range t.staged {
		write(chain, rules, len(rules) > 0)
	}
	for chain := range t.touched {
		branch, exists := t.branches[chain]
		var rules []string
		for _, key := range slices.Sorted(maps.Keys(branch)) {
			rules = append(rules, branch[key]...)
		}
		write(chain, rules, exists)
	}
	t.staged, t.touched = map[string][]string{}, map[string]bool{}
	return tx
}

// replace returns the transaction that turns what the kernel has into this
// table, of which nothing has been written yet.
func (t *table) replace(kernel *xtables.Table) *xtables.Transaction {
	tx := t.flush()
	for _, h := range t.hooks {
		if !kernel.Leads(h.from, h.to) {
			tx.Prepend(h.from, h.rule())
		}
	}
	wanted := func(chain string) bool { return t.written[chain].digest != 0 }
	removeChains(tx, kernel, func(chain string) bool { return !wanted(chain) && (isOwn(chain) || isStock(chain)) }, wanted)
	return tx
}

// verify says how the kernel's table differs from what was written.
func (t *table) verify(kernel *xtables.Table) error {
	for _, h := range t.hooks {
		if !kernel.Leads(h.from, h.to) {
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
