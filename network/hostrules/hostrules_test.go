package hostrules

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"keelson/network/dataplanetest"
)

func TestChainsAreMadeOnceAndComeBack(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	var k keeper
	for _, damage := range []string{"", "*mangle\n-X\nCOMMIT\n*filter\n-F\nCOMMIT\n", "*nat\n-N OTHER\nCOMMIT\n"} {
		dataplanetest.Run(t, damage, "iptables-restore", "--noflush")
		if err := k.ensure(t.Context()); err != nil {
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
	err := new(keeper).ensure(t.Context())
	if rules := dataplanetest.Run(t, "", "iptables-save"); !strings.Contains(rules, "-A KUBE-FIREWALL") {
		t.Errorf("after %v, IPv4 has:\n%s", err, rules)
	}
}
