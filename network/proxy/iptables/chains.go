package iptables

import (
	"fmt"
	"slices"
	"strings"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// Chains that kube-proxy has too. CNIs and scripts look for them, and since both
// programs enter through them, either takes over from the other in one transaction.
const (
	servicesChain    = "KUBE-SERVICES"
	externalChain    = "KUBE-EXTERNAL-SERVICES"
	nodePortsChain   = "KUBE-NODEPORTS"
	forwardChain     = "KUBE-FORWARD"
	markMasqChain    = "KUBE-MARK-MASQ"
	postroutingChain = "KUBE-POSTROUTING"
)

// The roots of the dispatch trees, the prefix of their branches, and those of a Service port's chains.
const (
	addressTree     = "KEELSON-ADDR"
	portTree        = "KEELSON-PORT"
	healthTree      = "KEELSON-HEALTH"
	hairpinTree     = "KEELSON-HAIRPIN"
	branchPrefix    = "KEELSON-TO-"
	frontendPrefix  = "KEELSON-SVC-"
	inClusterPrefix = "KEELSON-ALL-"
	externalPrefix  = "KEELSON-EXT-"
	rangesPrefix    = "KEELSON-SRC-"
	trialChain      = "KEELSON-TRIAL"
)

// externalMasqChain leads to KUBE-MARK-MASQ. Its first rule counts the connections to NodePorts on localhost.
const externalMasqChain = "KEELSON-MARK-MASQ"

// translatedChain accepts, in IPVS mode, the connections that go around IPVS.
const translatedChain = "KEELSON-TRANSLATED"

// toHairpins is the first rule of KUBE-POSTROUTING, and the last of KUBE-FORWARD.
const toHairpins = "-m conntrack --ctstate DNAT -j " + hairpinTree

func isOwn(chain string) bool {
	const formerLocalhostChain = "KEELSON-LOCALHOST"
	return hasPrefix(chain, addressTree, portTree, healthTree, hairpinTree, branchPrefix, frontendPrefix, inClusterPrefix,
		externalPrefix, rangesPrefix, trialChain, externalMasqChain, translatedChain, formerLocalhostChain)
}

func isShared(chain string) bool {
	return slices.Contains([]string{servicesChain, externalChain, nodePortsChain, forwardChain, markMasqChain, postroutingChain}, chain)
}

// isStock reports whether only kube-proxy, in iptables or IPVS mode, makes a chain.
func isStock(chain string) bool {
	return hasPrefix(chain, "KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-") ||
		slices.Contains([]string{"KUBE-PROXY-FIREWALL", "KUBE-PROXY-CANARY", "KUBE-NODE-PORT", "KUBE-LOAD-BALANCER",
			"KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER"}, chain)
}

func hasPrefix(chain string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(chain, prefix) })
}

// A hook is a rule in a built-in chain. Its text is kube-proxy's to the letter,
// so that kube-proxy, if it comes back, does not add a second one.
type hook struct{ from, match, comment, to string }

func (h hook) rule() string {
	return fmt.Sprintf(`%s-m comment --comment "kubernetes %s" -j %s`, h.match, h.comment, h.to)
}

func natHooks() []hook {
	return []hook{
		{"OUTPUT", "", "service portals", servicesChain},
		{"PREROUTING", "", "service portals", servicesChain},
		{"POSTROUTING", "", "postrouting rules", postroutingChain},
	}
}

func filterHooks() []hook {
	const isNew = "-m conntrack --ctstate NEW "
	return []hook{
		{"INPUT", isNew, "externally-visible service portals", externalChain},
		{"FORWARD", isNew, "externally-visible service portals", externalChain},
		{"INPUT", "", "health check service ports", nodePortsChain},
		{"FORWARD", isNew, "service portals", servicesChain},
		{"OUTPUT", isNew, "service portals", servicesChain},
		{"FORWARD", "", "forwarding rules", forwardChain},
	}
}

// newNAT returns the nat table without frontends.
func newNAT(family ipfamily.Family, settings service.Settings) *table {
	t := newTable("nat", natHooks())
	mark := settings.MasqueradeMark
	t.set(servicesChain, append([]string{"-j " + addressTree}, toNode(family, settings, nodePortsChain)...))
	t.set(nodePortsChain, []string{"-j " + portTree})
	if loopback := closedLoopback(family, settings); loopback != "" {
		t.set(nodePortsChain, []string{"! -d " + loopback + " -j " + portTree})
	}
	t.set(externalMasqChain, []string{markMasq})
	if family == ipfamily.IPv4 {
		t.set(externalMasqChain, []string{"-d 127.0.0.0/8 -g " + markMasqChain, markMasq})
	}
	t.set(markMasqChain, []string{fmt.Sprintf("-j MARK --or-mark %#x", mark)})
	t.set(postroutingChain, []string{
		toHairpins,
		fmt.Sprintf("-m mark ! --mark %#x/%#x -j RETURN", mark, mark),
		// Left set, the mark would masquerade the packet again inside a tunnel's.
		fmt.Sprintf("-j MARK --xor-mark %#x", mark),
		"-j MASQUERADE --random-fully",
	})
	return t
}

// newFilter returns the filter table without frontends.
func newFilter(family ipfamily.Family, settings service.Settings) *table {
	t := newTable("filter", filterHooks())
	t.set(servicesChain, []string{"-j " + addressTree})
	external := []string{"-j " + addressTree}
	if loopback := closedLoopback(family, settings); loopback != "" {
		external = append(external, "-d "+loopback+" -j RETURN")
	}
	t.set(externalChain, append(external, toNode(family, settings, portTree)...))
	t.set(nodePortsChain, []string{"-j " + healthTree})
	var forward []string
	if !settings.TCPBeLiberal {
		// Such a packet is not translated back, and its receiver would answer with a reset.
		forward = append(forward, "-m conntrack --ctstate INVALID -j DROP")
	}
	t.set(forwardChain, slices.Concat(forward, acceptForwarded(settings), []string{toHairpins}))
	return t
}

// acceptForwarded lets masqueraded connections through a FORWARD chain that drops by default.
func acceptForwarded(settings service.Settings) []string {
	return []string{
		fmt.Sprintf("-m mark --mark %#x/%#x -j ACCEPT", settings.MasqueradeMark, settings.MasqueradeMark),
		"-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
	}
}

// toNode returns the rules that send traffic for the NodePort addresses to a chain.
func toNode(family ipfamily.Family, settings service.Settings, chain string) []string {
	var rules []string
	for _, prefix := range settings.NodePortPrefixes(family) {
		rules = append(rules, fmt.Sprintf("-d %s -m addrtype --dst-type LOCAL -j %s", prefix, chain))
	}
	return rules
}

// closedLoopback returns the family's loopback range if it serves no NodePorts.
func closedLoopback(family ipfamily.Family, settings service.Settings) string {
	switch {
	case family == ipfamily.IPv6:
		return "::1/128"
	case !settings.LocalhostNodePorts:
		return "127.0.0.0/8"
	}
	return ""
}
