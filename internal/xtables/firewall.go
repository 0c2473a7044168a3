package xtables

import (
	"context"
	"slices"
)

// FirewallChain is the chain of the IPv4 filter table that drops other hosts' connections to
// 127.0.0.0/8. With route_localnet on, nothing else keeps them from the node's loopback listeners.
const FirewallChain = "KUBE-FIREWALL"

const firewallRule = `! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" ` +
	`-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP`

// missingFirewall reports whether KUBE-FIREWALL lacks its rule, and which chains lack their jump to it.
func missingFirewall(filter *Table) (rule bool, jumps []string) {
	digest := filter.Chains[FirewallChain]
	return digest == 0 || digest == Empty,
		slices.DeleteFunc([]string{"INPUT", "OUTPUT"}, func(from string) bool { return filter.HasJump(from, FirewallChain) })
}

// HasFirewall reports whether the filter table has KUBE-FIREWALL and the jumps to it.
func HasFirewall(filter *Table) bool {
	rule, jumps := missingFirewall(filter)
	return !rule && len(jumps) == 0
}

// EnsureFirewall adds what the filter table, as it was read, lacks of KUBE-FIREWALL and the jumps to it.
func (t *Tool) EnsureFirewall(ctx context.Context, filter *Table) error {
	rule, jumps := missingFirewall(filter)
	if rule {
		// The kubelet and the proxy may both get here. An append would then add the rule twice.
		var tx Transaction
		tx.WriteChain(FirewallChain, firewallRule)
		if err := t.Restore(ctx, new(Script).Add("filter", &tx)); err != nil {
			return err
		}
	}
	for _, from := range jumps {
		// Not InsertUnique: iptables-nft cannot check a chain that holds a native nftables rule.
		if err := t.call(ctx, func() error { return t.client.Insert("filter", from, 1, "-j", FirewallChain) }); err != nil {
			return err
		}
	}
	return nil
}

// DeleteDuplicateFirewallJumps leaves one jump to KUBE-FIREWALL in each chain that has several.
func (t *Transaction) DeleteDuplicateFirewallJumps(filter *Table) {
	t.DeleteDuplicateJumps(filter, "INPUT", FirewallChain)
	t.DeleteDuplicateJumps(filter, "OUTPUT", FirewallChain)
}
