package hostrules

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"keelson/internal/writes"
	"keelson/network/proxy/dataplanetest"
)

func TestChainsAreMadeOnceAndComeBack(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	var s syncer
	for _, damage := range []string{"", "*mangle\n-X\nCOMMIT\n*filter\n-F\nCOMMIT\n", "*nat\n-N OTHER\nCOMMIT\n"} {
		dataplanetest.Run(t, damage, "iptables-restore", "--noflush")
		if err := s.sync(t.Context()); err != nil {
			t.Fatal(err)
		}
		rules := dataplanetest.Run(t, "", "iptables-save")
		for text, want := range map[string]int{":KUBE-IPTABLES-HINT": 1, ":KUBE-KUBELET-CANARY": 3, "-j KUBE-FIREWALL": 2, "-A KUBE-FIREWALL": 1} {
			if got := strings.Count(rules, text); got != want {
				t.Errorf("after %q, %q occurs %d times, want %d:\n%s", damage, text, got, want, rules)
			}
		}
	}
}

func TestBrokenIPv6ProgramsDoNotHoldUpIPv4(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	folder := t.TempDir()
	if err := os.WriteFile(filepath.Join(folder, "ip6tables"), []byte("#!/bin/sh\nexit 1\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
	err := new(syncer).sync(t.Context())
	if rules := dataplanetest.Run(t, "", "iptables-save"); !strings.Contains(rules, "-A KUBE-FIREWALL") {
		t.Errorf("after %v, IPv4 has:\n%s", err, rules)
	}
}

func TestEachJumpExistsOnceBesideNativeRules(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	if !strings.Contains(dataplanetest.Run(t, "", "iptables", "--version"), "nf_tables") {
		t.Skip("needs the nft variant")
	}
	var s syncer
	for _, damage := range []string{"", "*nat\n-N OTHER\nCOMMIT\n", "*filter\n-I INPUT -j KUBE-FIREWALL\n-I INPUT -j KUBE-FIREWALL\nCOMMIT\n"} {
		dataplanetest.Run(t, damage, "iptables-restore", "--noflush")
		dataplanetest.Run(t, "add table ip filter; add chain ip filter other; add rule ip filter other ct state established accept", "nft", "-f", "-")
		if err := s.sync(t.Context()); err != nil {
			t.Fatal(err)
		}
		if rules := dataplanetest.Run(t, "", "nft", "list", "ruleset"); strings.Count(rules, "jump KUBE-FIREWALL") != 2 {
			t.Errorf("after %q, want one jump from INPUT and one from OUTPUT:\n%s", damage, rules)
		}
	}
}

func TestChainsAndJumpsAreAddedBesideNativeRulesInBuiltInChains(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	if !strings.Contains(dataplanetest.Run(t, "", "iptables", "--version"), "nf_tables") {
		t.Skip("needs the nft variant")
	}
	for _, table := range []string{"mangle", "nat", "filter"} {
		dataplanetest.Run(t, "", "iptables", "-t", table, "-A", "OUTPUT", "-j", "RETURN") // which creates the chain
		dataplanetest.Run(t, "insert rule ip "+table+" OUTPUT ct state new tcp dport { 7, 9 } accept", "nft", "-f", "-")
	}
	for range 2 {
		if err := new(syncer).sync(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	rules := dataplanetest.Run(t, "", "nft", "list", "ruleset", "ip")
	for text, want := range map[string]int{"chain " + hintChain: 1, "chain " + canaryChain: 3, "jump KUBE-FIREWALL": 2, "{ 7, 9 }": 3} {
		if got := strings.Count(rules, text); got != want {
			t.Errorf("%q occurs %d times, want %d:\n%s", text, got, want, rules)
		}
	}
}

func TestAFailureThatLastsIsReported(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	broken := filepath.Join(t.TempDir(), "iptables-restore")
	if err := os.WriteFile(broken, []byte("#!/bin/sh\necho no room >&2; exit 1\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", filepath.Dir(broken)+":"+os.Getenv("PATH"))
	failures := writes.New()
	go func() { _ = Run(writes.With(t.Context(), failures)) }() // it only ever returns nil
	await := func(want int) {
		for deadline := time.Now().Add(dataplanetest.Timeout); len(failures.List()) != want; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("the failing writes are %v, want %d", failures.List(), want)
			}
		}
	}
	await(1)
	if err := os.Remove(broken); err != nil {
		t.Fatal(err)
	}
	await(0)
}
