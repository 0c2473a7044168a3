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

// A chainSelector reports whether to remove a chain.
type chainSelector func(o owners, table, chain string) bool

// owners says whether this back end was the last to write the shared
// chains, and whether the filter table has chains that only kube-proxy makes.
type owners struct{ keelsonHasShared, kubeProxyHasFilter bool }

// Cleanup removes this back end's chains, and those of WithFirewall. The chains that it shares
// with kube-proxy stay if kube-proxy has taken them over. KUBE-FIREWALL stays too: the kubelet
// keeps it as well, and route_localnet, which makes it necessary, may have other users.
func (d *Dataplane) Cleanup(ctx context.Context) error {
	return remove(ctx, func(o owners, table, chain string) bool {
		return isOwn(chain) || o.keelsonHasShared && isShared(chain) || !o.kubeProxyHasFilter && table == "filter" && isFirewall(chain)
	})
}

// RemoveStock removes kube-proxy's chains, and the shared ones unless this back end is using them.
func (d *Dataplane) RemoveStock(ctx context.Context) error {
	return remove(ctx, func(o owners, _, chain string) bool {
		return isKubeProxyOnly(chain) || !o.keelsonHasShared && isShared(chain)
	})
}

// RemoveServices is Cleanup and RemoveStock for a node that another back end
// serves. It keeps the chains that WithFirewall maintains for that back end.
func RemoveServices(ctx context.Context) error {
	return remove(ctx, func(_ owners, table, chain string) bool {
		return (isOwn(chain) || isKubeProxyOnly(chain) || isShared(chain)) && (table != "filter" || !isFirewall(chain))
	})
}

// StockFamilies returns the IP families in which kube-proxy's rules are in use, in its iptables or IPVS mode.
func StockFamilies(ctx context.Context) (families []ipfamily.Family, _ error) {
	tools, err := xtables.ProbeAll(ctx)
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

func remove(ctx context.Context, selector chainSelector) error {
	tools, err := xtables.ProbeAll(ctx)
	for _, tool := range tools {
		err = errors.Join(err, removeFromFamily(ctx, tool, selector))
	}
	return err
}

func removeFromFamily(ctx context.Context, tool *xtables.Tool, selector chainSelector) error {
	// The nat table shows who owns the shared chains, so it goes last: after a crash, the next run decides the same.
	tables := []string{"mangle", "filter", "nat"}
	kernel, err := tool.Read(ctx, tables...)
	if err != nil {
		return err
	}
	nat := kernel["nat"]
	flushed := nat.Chains[addressTree] != 0 && nat.Chains[servicesChain] == xtables.Empty
	o := owners{
		keelsonHasShared:   flushed || nat.HasJump(servicesChain, addressTree),
		kubeProxyHasFilter: slices.ContainsFunc(slices.Collect(maps.Keys(kernel["filter"].Chains)), isKubeProxyOnly),
	}
	script := &xtables.Script{}
	for _, name := range tables {
		script.Add(name, removalTransaction(kernel[name], func(chain string) bool { return selector(o, name, chain) }))
	}
	return tool.Restore(ctx, script)
}

// removalTransaction removes the selected chains. It keeps KUBE-MARK-MASQ and KUBE-POSTROUTING
// if another program's chain uses the former, as the portmap CNI plugin can be configured to.
func removalTransaction(kernel *xtables.Table, selected func(chain string) bool) *xtables.Transaction {
	tx := &xtables.Transaction{}
	usedByOthers := slices.ContainsFunc(kernel.Jumps, func(j xtables.Jump) bool {
		return j.To == markMasqChain && !isOwn(j.From) && !isKubeProxyOnly(j.From) && !isShared(j.From)
	})
	kept := func(chain string) bool { return usedByOthers && (chain == markMasqChain || chain == postroutingChain) }
	if usedByOthers && selected(hairpinTree) && kernel.HasJump(postroutingChain, hairpinTree) {
		tx.DeleteRule(postroutingChain, hairpinJump)
	}
	removeChains(tx, kernel, func(chain string) bool { return selected(chain) && !kept(chain) }, kept)
	return tx
}

// removeChains deletes the selected chains, and the jumps to them from built-in chains. A chain
// that some remaining chain jumps to can only be flushed. It is all one transaction, so that
// no packet sees a half-removed rule set, and because there may be thousands of chains.
func removeChains(tx *xtables.Transaction, kernel *xtables.Table, selected, rewritten func(chain string) bool) {
	referenced := map[string]bool{}
	for _, j := range kernel.Jumps {
		switch {
		case !selected(j.To):
		case xtables.IsBuiltIn(j.From):
			tx.DeleteJump(j)
		case !selected(j.From) && !rewritten(j.From):
			referenced[j.To] = true
		}
	}
	for chain := range kernel.Chains {
		if referenced[chain] {
			tx.WriteChain(chain)
		} else if selected(chain) {
			tx.DeleteChain(chain)
		}
	}
}
