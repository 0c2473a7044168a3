package xtables

// FirewallChain guards the node's loopback addresses.
const FirewallChain = "KUBE-FIREWALL"

const firewallRule = `! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" ` +
	`-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP`

// GuardLoopback adds to a transaction whatever the IPv4 filter table lacks of
// KUBE-FIREWALL, and reports whether it lacked anything. With route_localnet
// on, that chain is what keeps neighbours from the node's loopback listeners.
func GuardLoopback(filter *Table, t *Transaction) (lacking bool) {
	if digest := filter.Chains[FirewallChain]; digest == 0 || digest == Empty {
		t.Write(FirewallChain, firewallRule)
		lacking = true
	}
	for _, hook := range []string{"INPUT", "OUTPUT"} {
		if !filter.Leads(hook, FirewallChain) {
			t.Prepend(hook, "-j "+FirewallChain)
			lacking = true
		}
	}
	return lacking
}

// DeleteRepeatedGuards adds to a transaction the removal of repeated jumps to KUBE-FIREWALL.
func DeleteRepeatedGuards(filter *Table, t *Transaction) {
	t.DeleteRepeats(filter, "INPUT", FirewallChain)
	t.DeleteRepeats(filter, "OUTPUT", FirewallChain)
}
