package iptables_test

import (
	"strings"
	"testing"

	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/service"
)

// withNativeRules runs a test where each table has rules that iptables cannot print, in a
// chain of someone else's and in the built-in chains.
func withNativeRules(t *testing.T, test func(*testing.T, node)) {
	t.Parallel()
	if !dataplanetest.InNode(t) {
		return
	}
	n := newNode(t, "nft")
	for _, program := range []string{"iptables", "ip6tables"} {
		// This makes the built-in chains.
		dataplanetest.Run(t, "*nat\n-A OUTPUT -j RETURN\n-F\nCOMMIT\n*filter\n-A FORWARD -j RETURN\n-F\nCOMMIT\n", program+"-nft-restore", "--noflush")
	}
	for _, family := range []string{"ip", "ip6"} {
		nft(t, strings.ReplaceAll(`
			add chain FAMILY filter other; add rule FAMILY filter other ct state established accept
			add chain FAMILY nat other; add rule FAMILY nat other ct state established accept
			add rule FAMILY filter FORWARD ct state established tcp dport { 7, 9 } accept
			add rule FAMILY nat OUTPUT ct state new tcp dport { 7, 9 } accept`, "FAMILY", family))
	}
	if saved := dataplanetest.Run(t, "", "iptables-nft-save"); strings.Contains(saved, "*filter") {
		t.Skipf("this iptables-save can print such rules:\n%s", saved)
	}
	test(t, n)
}

func nft(t *testing.T, script string) string { return dataplanetest.Run(t, script, "nft", "-f", "-") }

func TestBehaviourBesideNativeRules(t *testing.T) {
	withNativeRules(t, func(t *testing.T, n node) { n.suite().Behaviour(t) })
}

func TestUpdatesBesideNativeRules(t *testing.T) {
	withNativeRules(t, func(t *testing.T, n node) {
		suite := n.suite()
		suite.Dump = nil
		suite.Property(t)
	})
}

func TestEachJumpExistsOnceBesideNativeRules(t *testing.T) {
	withNativeRules(t, func(t *testing.T, n node) {
		settings, all := dataplanetest.Settings(), []service.Frontend{web(1, 3)}
		settings.LocalhostNodePorts = true
		dataplane := n.open(settings)
		count := func(when string, wanted map[string]int) {
			t.Helper()
			rules := nft(t, "list ruleset ip")
			for text, want := range wanted {
				if got := strings.Count(rules, text); got != want {
					t.Errorf("%s, %q occurs %d times, want %d:\n%s", when, text, got, want, rules)
				}
			}
		}
		once := map[string]int{"jump KUBE-FORWARD": 1, "jump KUBE-SERVICES": 4, "jump KUBE-POSTROUTING": 1, "jump KUBE-FIREWALL": 2, "{ 7, 9 }": 2}
		for range 3 {
			must(t, dataplane.Replace(t.Context(), all))
			must(t, dataplane.Check(t.Context()))
		}
		count("after three syncs", once)

		n.restore(t, duplicateJumps)
		must(t, dataplane.Replace(t.Context(), all))
		must(t, dataplane.Check(t.Context()))
		count("after a sync over repeated jumps", once)
		n.restore(t, duplicateJumps)
		must(t, dataplane.Check(t.Context()))
		count("after a check over repeated jumps", once)

		for _, damage := range []string{"flush chain ip nat PREROUTING", "flush chain ip filter KUBE-FORWARD", "insert rule ip nat KUBE-SERVICES ct state new accept"} {
			nft(t, damage)
			if dataplane.Check(t.Context()) == nil {
				t.Errorf("Check passed after %q", damage)
			}
			must(t, dataplane.Replace(t.Context(), all))
			must(t, dataplane.Check(t.Context()))
		}
		count("after repairs", once)

		must(t, dataplane.Cleanup(t.Context()))
		count("after cleanup", map[string]int{"KEELSON": 0, "KUBE-SERVICES": 0, "KUBE-FORWARD": 0, "{ 7, 9 }": 2, "chain other": 2})
	})
}

var duplicateJumps = strings.Repeat(`*nat
-I OUTPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
COMMIT
*filter
-I FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD
-I OUTPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-I INPUT -j KUBE-FIREWALL
COMMIT
`, 2)

func TestDuplicateJumpsAreRemovedAndForeignJumpsStay(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		settings := dataplanetest.Settings()
		settings.LocalhostNodePorts = true
		dataplane := n.open(settings)
		must(t, dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}))
		n.restore(t, "*filter\n-A FORWARD -i eth9 -j KUBE-FORWARD\nCOMMIT\n")
		before := n.dump(t)
		n.restore(t, duplicateJumps)
		must(t, dataplane.Check(t.Context()))
		if after := n.dump(t); len(after) != len(before) || !strings.Contains(after, "eth9") {
			t.Errorf("before the repeats:\n%s\nnow:\n%s", before, after)
		}
	})
}

func TestRulesThatNoPacketReachesAreNotListed(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		dataplane := n.open(dataplanetest.Settings())
		must(t, dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}))
		n.restore(t, "*nat\n-F PREROUTING\nCOMMIT\n")
		if listed, err := dataplane.List(t.Context()); len(listed) > 0 || err != nil {
			t.Errorf("got %v, %v", listed, err)
		}
	})
}
