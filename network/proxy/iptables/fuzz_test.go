package iptables

import (
	"strings"
	"testing"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
	"keelson/network/proxy/service"
)

// FuzzSavedRules checks that no name, once in a comment, changes how a line of iptables-save is read.
func FuzzSavedRules(f *testing.F) {
	f.Add("shop/web:http")
	f.Add("a\" -j ACCEPT\n-A INPUT -d 192.0.2.2/32 --dport 22 -g X")
	f.Add("--dport")
	f.Fuzz(func(t *testing.T, name string) {
		// Other programs' rules can be any text.
		parseLeafRule(ipfamily.IPv4, name)
		if target, _ := xtables.Target(name); !strings.Contains(name, target) {
			t.Fatalf("the target is %q", target)
		}

		comment := commentText(name)
		if len(comment) > 230 || strings.ContainsAny(comment, "\"'\\ \t\r\n\x00") {
			t.Fatalf("the comment is %q", comment)
		}
		rule := `-d 192.0.2.1/32 -p tcp -m tcp --dport 80 -m comment --comment "` + comment + ` ClusterIP" -j DNAT --to-destination 192.0.2.3:8080`
		if target, to := xtables.Target(rule); target != "DNAT" || to.String() != "192.0.2.3:8080" {
			t.Fatalf("%s leads to %s %s", rule, target, to)
		}
		if at, read, ok := parseLeafRule(ipfamily.IPv4, rule); !ok || read != comment || at.IP.String() != "192.0.2.1" || at.Port != 80 || at.Protocol != service.TCP {
			t.Fatalf("%s is read as %v of %q", rule, at, read)
		}
	})
}
