package hostrules

import (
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
