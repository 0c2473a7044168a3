package xtables

const (
	firewallChain = "KUBE-FIREWALL"
	firewallRule  = `! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" ` +
		`-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP`
)

// GuardLoopback adds to a transaction whatever the IPv4 filter table lacks of
// KUBE-FIREWALL, and reports whether it lacked anything. With route_localnet
// on, that chain is what keeps neighbours from the node's loopback listeners.
func GuardLoopback(filter *Table, t *Transaction) (lacking bool) {
	if digest := filter.Chains[firewallChain]; digest == 0 || digest == Empty {
		t.Write(firewallChain, firewallRule)
		lacking = true
	}
	for _, hook := range []string{"INPUT", "OUTPUT"} {
		if !filter.Leads(hook, firewallChain) {
			t.Prepend(hook, "-j "+firewallChain)
			lacking = true
		}
	}
	return lacking
}
