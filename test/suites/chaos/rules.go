package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"time"

	"keelson/test/harness/labtest"
)

// foreignNet begins the one address that each foreign rule matches. No packet of the lab has such an address.
const foreignNet = "192.0.2."

// Other programs' rules in the tables that Keelson shares. Those that are written with nft
// leave iptables unable to list their table, or the very chain that has Keelson's jumps.
const (
	byIptables = `iptables-restore --wait --noflush <<END
*filter
:OTHER-FIREWALL -
:KUBE-OTHER-FORWARD -
-A OTHER-FIREWALL -s 192.0.2.1 -m comment --comment "not Keelson's -j KUBE-SERVICES" -j DROP
-A KUBE-OTHER-FORWARD -s 192.0.2.2 -j ACCEPT
-I INPUT -s 192.0.2.3 -j OTHER-FIREWALL
-A FORWARD -s 192.0.2.4 -j KUBE-OTHER-FORWARD
COMMIT
*nat
:OTHER-NAT -
-A OTHER-NAT -s 192.0.2.5 -j RETURN
-I PREROUTING -s 192.0.2.6 -j OTHER-NAT
-A POSTROUTING -s 192.0.2.7 -j MASQUERADE
COMMIT
END
`
	inOwnChains = `nft -f - <<END
add chain ip filter other
add rule ip filter other ip saddr 192.0.2.8 ct state established accept
add chain ip nat other
add rule ip nat other ip saddr 192.0.2.9 ct state established accept
END
`
	inSharedChains = `nft -f - <<END
insert rule ip filter INPUT ip saddr 192.0.2.10 ct state established accept
add rule ip filter FORWARD ip saddr 192.0.2.11 ct state established accept
add rule ip nat PREROUTING ip saddr 192.0.2.12 ct state new accept
END
`
)

// A rule is one of the tables ip filter and ip nat, or with no text a chain itself.
type rule struct{ table, chain, text, handle string }

// parseRules reads what "nft --handle list ruleset ip" prints.
func parseRules(listing string) (rules []rule) {
	var table, chain string
	for line := range strings.Lines(listing) {
		text, handle, has := strings.Cut(strings.TrimSpace(line), " # handle ")
		words := strings.Fields(text)
		switch {
		case !has:
		case words[0] == "table":
			table = words[2]
		case table != "filter" && table != "nat":
		case words[0] == "chain":
			chain = words[1]
			rules = append(rules, rule{table, chain, "", handle})
		default:
			rules = append(rules, rule{table, chain, text, handle})
		}
	}
	return rules
}

func (n *node) rules(ctx context.Context) ([]rule, error) {
	listing, err := n.Run(ctx, "nft", "--handle", "list", "ruleset", "ip")
	return parseRules(listing), err
}

// jumps counts Keelson's jumps from the built-in chains.
func jumps(rules []rule) map[string]int {
	builtIn, jump := regexp.MustCompile(`^(INPUT|FORWARD|OUTPUT|PREROUTING|POSTROUTING)$`), regexp.MustCompile(`jump ((KUBE|KEELSON)-\S+)`)
	counts := map[string]int{}
	for _, r := range rules {
		if m := jump.FindStringSubmatch(r.text); m != nil && builtIn.MatchString(r.chain) && !strings.Contains(r.text, foreignNet) {
			counts[fmt.Sprintf("%s %s to %s", r.table, r.chain, m[1])]++
		}
	}
	return counts
}

// checkRules demands that no jump is there twice, and that each rule which the script added is there still.
func checkRules(rules []rule, script string) (err error) {
	counts := jumps(rules)
	for _, jump := range slices.Sorted(maps.Keys(counts)) {
		err = errors.Join(err, labtest.Want(counts[jump] == 1, "the jump from %s is there %d times", jump, counts[jump]))
	}
	for _, address := range regexp.MustCompile(regexp.QuoteMeta(foreignNet)+`\d+ `).FindAllString(script, -1) {
		kept := slices.ContainsFunc(rules, func(r rule) bool { return strings.Contains(r.text, address) })
		err = errors.Join(err, labtest.Want(kept, "the foreign rule for %sis gone", address))
	}
	return err
}

// firewall runs change between two looks of foreignRules, with the script of the rules that the node has now.
func (n *node) firewall(change func(script *string) error) error {
	n.reloading.Lock()
	defer n.reloading.Unlock()
	return change(&n.foreign)
}

// foreignRules keeps other programs' rules on a node for a while, through the other faults, and watches the tables.
func (r *run) foreignRules(ctx context.Context, n *node, random *rand.Rand) error {
	kinds := []string{byIptables, byIptables + inOwnChains, byIptables + inSharedChains, byIptables + inOwnChains + inSharedChains}
	if err := n.addForeign(ctx, kinds[random.IntN(len(kinds))]); err != nil {
		return err
	}
	r.results.count("sets of foreign rules", 1)
	var wrong error
	for looks := 10 + random.IntN(20); looks > 0 && wrong == nil; looks-- {
		if err := labtest.Sleep(ctx, 2*time.Second); err != nil {
			return err
		}
		// Both halves may put a jump back at once after a flush, so a second one has the time of a repair to go.
		wrong = within(ctx, repairLimit, "sound tables beside foreign rules on "+n.Name, func() error {
			return n.firewall(func(script *string) error {
				rules, err := n.rules(ctx)
				return errors.Join(err, checkRules(rules, *script))
			})
		})
	}
	r.results.problem(wrong)
	return errors.Join(n.removeForeign(ctx), pause(ctx, random, 5*time.Second, 15*time.Second))
}

func (n *node) addForeign(ctx context.Context, rules string) error {
	return n.firewall(func(script *string) error {
		*script = rules
		_, err := n.sh(ctx, rules)
		return err
	})
}

func (n *node) removeForeign(ctx context.Context) error {
	return n.firewall(func(script *string) error {
		*script = ""
		rules, err := n.rules(ctx)
		var first, then string
		for _, r := range rules {
			if strings.Contains(r.text, foreignNet) {
				first += fmt.Sprintf("delete rule ip %s %s handle %s\n", r.table, r.chain, r.handle)
			} else if r.text == "" && strings.Contains(strings.ToLower(r.chain), "other") {
				then += fmt.Sprintf("delete chain ip %s %s\n", r.table, r.chain)
			}
		}
		_, notRemoved := n.RunWithInput(ctx, first+then, "nft", "-f", "-")
		return errors.Join(err, notRemoved)
	})
}
