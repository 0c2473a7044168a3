package iptables

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
)

// A selection looks at all the tables, and says which of their chains are to go.
type selection func(kernel map[string]*xtables.Table) (doomed func(table, chain string) bool)

// Cleanup removes this back end's chains, and those of WithFirewall. Those that it shares
// with kube-proxy stay if kube-proxy has taken them over. KUBE-FIREWALL stays too: it is
// the kubelet's as well, and route_localnet, which it guards, may have other users.
func (d *Dataplane) Cleanup(ctx context.Context) error {
	return remove(ctx, d.variant, func(kernel map[string]*xtables.Table) func(table, chain string) bool {
		inCharge, stockRuns := isInCharge(kernel["nat"]), slices.ContainsFunc(slices.Collect(maps.Keys(kernel["filter"].Chains)), isStock)
		return func(table, chain string) bool {
			return isOwn(chain) || inCharge && isShared(chain) || !stockRuns && table == "filter" && isFirewall(chain)
		}
	})
}

// RemoveStock removes kube-proxy's chains, and the shared ones unless this back end is using them.
func (d *Dataplane) RemoveStock(ctx context.Context) error {
	return remove(ctx, d.variant, func(kernel map[string]*xtables.Table) func(table, chain string) bool {
		inCharge := isInCharge(kernel["nat"])
		return func(_, chain string) bool { return isStock(chain) || !inCharge && isShared(chain) }
	})
}

// RemoveServices is Cleanup and RemoveStock for a node that another back end
// serves. It leaves to WithFirewall the chains that accept that one's traffic.
func RemoveServices(ctx context.Context, variant xtables.Variant) error {
	return remove(ctx, variant, func(map[string]*xtables.Table) func(table, chain string) bool {
		return func(table, chain string) bool {
			return (isOwn(chain) || isStock(chain) || isShared(chain)) && (table != "filter" || !isFirewall(chain))
		}
	})
}

// StockFamilies returns those in which kube-proxy's rules are in use, in its iptables or IPVS mode.
func StockFamilies(ctx context.Context, variant xtables.Variant) (families []ipfamily.Family, _ error) {
	tools, err := xtables.ProbeAll(ctx, variant)
	for _, tool := range tools {
		nat, failure := tool.ReadChains(ctx, "nat", servicesChain)
		if err = errors.Join(err, failure); slices.ContainsFunc(nat.Jumps, func(j xtables.Jump) bool {
			return j.From == servicesChain && (strings.HasPrefix(j.To, "KUBE-SVC-") || j.To == "KUBE-NODE-PORT")
		}) {
			families = append(families, tool.Family)
		}
	}
	return families, err
}

func remove(ctx context.Context, variant xtables.Variant, choose selection) error {
	tools, err := xtables.ProbeAll(ctx, variant)
	for _, tool := range tools {
		err = errors.Join(err, removeWith(ctx, tool, choose))
	}
	return err
}

func removeWith(ctx context.Context, tool *xtables.Tool, choose selection) error {
	// The nat table says who is in charge, so it goes last in case of a crash.
	tables := []string{"mangle", "filter", "nat"}
	kernel, err := tool.Read(ctx, tables...)
	if err != nil {
		return err
	}
	doomed := choose(kernel)
	script := &xtables.Script{}
	for _, name := range tables {
		script.Add(name, removal(kernel[name], func(chain string) bool { return doomed(name, chain) }))
	}
	return tool.Restore(ctx, script)
}

// removal returns the transaction that removes the doomed chains. The two that
// masquerade stay if others use them, as the portmap plugin can be told to.
func removal(kernel *xtables.Table, doomed func(chain string) bool) *xtables.Transaction {
	tx := &xtables.Transaction{}
	lent := slices.ContainsFunc(kernel.Jumps, func(j xtables.Jump) bool {
		return j.To == markMasqChain && !isOwn(j.From) && !isStock(j.From) && !isShared(j.From)
	})
	spared := func(chain string) bool { return lent && (chain == markMasqChain || chain == postroutingChain) }
	if lent && doomed(hairpinTree) && kernel.HasJump(postroutingChain, hairpinTree) {
		tx.DeleteRule(postroutingChain, toHairpins)
	}
	removeChains(tx, kernel, func(chain string) bool { return doomed(chain) && !spared(chain) }, spared)
	return tx
}

// isInCharge reports whether this back end was the last to write the shared chains.
func isInCharge(nat *xtables.Table) bool {
	flushed := nat.Chains[addressTree] != 0 && nat.Chains[servicesChain] == xtables.Empty
	return flushed || nat.HasJump(servicesChain, addressTree)
}

// removeChains deletes the doomed chains, and the rules in built-in chains that
// lead to them. One that some lasting chain leads to can only be emptied.
func removeChains(tx *xtables.Transaction, kernel *xtables.Table, doomed, rewritten func(chain string) bool) {
	held := map[string]bool{}
	for _, jump := range kernel.Jumps {
		switch {
		case !doomed(jump.To):
		case xtables.IsBuiltIn(jump.From):
			tx.DeleteJump(jump)
		case !doomed(jump.From) && !rewritten(jump.From):
			held[jump.To] = true
		}
	}
	for chain := range kernel.Chains {
		if held[chain] {
			tx.WriteChain(chain)
		} else if doomed(chain) {
			tx.DeleteChain(chain)
		}
	}
}
