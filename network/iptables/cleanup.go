package iptables

import (
	"context"
	"errors"
	"slices"

	"keelson/network/iptables/xtables"
)

// Cleanup removes this back end's chains. Those that it shares with kube-proxy
// stay if kube-proxy has taken them over. KUBE-FIREWALL stays too: it is the
// kubelet's as well, and route_localnet, which it guards, may have other users.
func (d *Dataplane) Cleanup(ctx context.Context) error {
	return d.remove(ctx, func(chain string, inCharge bool) bool { return isOwn(chain) || inCharge && isShared(chain) })
}

// RemoveStock removes kube-proxy's chains, and the shared ones unless this back
// end is using them. Other back ends therefore must not use the shared names.
func (d *Dataplane) RemoveStock(ctx context.Context) error {
	return d.remove(ctx, func(chain string, inCharge bool) bool { return isStock(chain) || !inCharge && isShared(chain) })
}

func (d *Dataplane) remove(ctx context.Context, doomed func(chain string, inCharge bool) bool) error {
	tools, err := xtables.FindAll(ctx, d.variant)
	for _, tool := range tools {
		err = errors.Join(err, removeWith(ctx, tool, doomed))
	}
	return err
}

func removeWith(ctx context.Context, tool *xtables.Tool, doomed func(chain string, inCharge bool) bool) error {
	// The nat table says who is in charge, so it goes last in case of a crash.
	tables := []string{"mangle", "filter", "nat"}
	kernel, err := tool.Read(ctx, tables...)
	if err != nil {
		return err
	}
	inCharge := isInCharge(kernel["nat"])
	script := &xtables.Script{}
	for _, name := range tables {
		script.Add(name, removal(kernel[name], func(chain string) bool { return doomed(chain, inCharge) }))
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
	if lent && doomed(hairpinTree) && kernel.Leads(postroutingChain, hairpinTree) {
		tx.DeleteRule(postroutingChain, toHairpins)
	}
	removeChains(tx, kernel, func(chain string) bool { return doomed(chain) && !spared(chain) }, spared)
	return tx
}

// isInCharge reports whether this back end was the last to write the shared chains.
func isInCharge(nat *xtables.Table) bool {
	flushed := nat.Chains[addressTree] != 0 && nat.Chains[servicesChain] == xtables.Empty
	return flushed || nat.Leads(servicesChain, addressTree)
}

// removeChains deletes the doomed chains, and the rules in built-in chains that
// lead to them. One that some lasting chain leads to can only be emptied.
func removeChains(tx *xtables.Transaction, kernel *xtables.Table, doomed, rewritten func(chain string) bool) {
	held := map[string]bool{}
	for _, jump := range kernel.Jumps {
		switch {
		case !doomed(jump.To):
		case xtables.IsBuiltIn(jump.From):
			tx.DeleteRule(jump.From, jump.Rule)
		case !doomed(jump.From) && !rewritten(jump.From):
			held[jump.To] = true
		}
	}
	for chain := range kernel.Chains {
		if held[chain] {
			tx.Write(chain)
		} else if doomed(chain) {
			tx.Delete(chain)
		}
	}
}
