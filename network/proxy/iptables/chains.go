package iptables

import (
	"fmt"
	"slices"
	"strings"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// Chains that kube-proxy has too. CNI plugins and scripts look for them. Both programs'
// rules start in them, so either can take over from the other in one transaction.
const (
	servicesChain    = "KUBE-SERVICES"
	externalChain    = "KUBE-EXTERNAL-SERVICES"
	nodePortsChain   = "KUBE-NODEPORTS"
	forwardChain     = "KUBE-FORWARD"
	markMasqChain    = "KUBE-MARK-MASQ"
	postroutingChain = "KUBE-POSTROUTING"
)

// The roots of the dispatch trees, the name prefixes of their branches and of a Service
// port's chains, and the chain in which kernel modules are probed.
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
	probeChain      = "KEELSON-TRIAL"
)

// externalMasqChain jumps to KUBE-MARK-MASQ. Its first rule counts the connections to NodePorts on localhost.
const externalMasqChain = "KEELSON-MARK-MASQ"

// translatedChain accepts, in IPVS mode, the connections that nftables translates instead of IPVS.
const translatedChain = "KEELSON-TRANSLATED"

// hairpinJump is the first rule of KUBE-POSTROUTING, and the last of KUBE-FORWARD.
const hairpinJump = "-m conntrack --ctstate DNAT -j " + hairpinTree

// isOwn reports whether only Keelson makes a chain.
func isOwn(chain string) bool {
	const obsoleteLocalhostChain = "KEELSON-LOCALHOST" // the first release wrote it
	return hasPrefix(chain, addressTree, portTree, healthTree, hairpinTree, branchPrefix, frontendPrefix, inClusterPrefix,
		externalPrefix, rangesPrefix, probeChain, externalMasqChain, translatedChain, obsoleteLocalhostChain)
}

func isShared(chain string) bool {
	return slices.Contains([]string{servicesChain, externalChain, nodePortsChain, forwardChain, markMasqChain, postroutingChain}, chain)
}

// isKubeProxyOnly reports whether only kube-proxy, in iptables or IPVS mode, makes a chain.
func isKubeProxyOnly(chain string) bool {
	return hasPrefix(chain, "KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-") ||
		slices.Contains([]string{"KUBE-PROXY-FIREWALL", "KUBE-PROXY-CANARY", "KUBE-NODE-PORT", "KUBE-LOAD-BALANCER",
			"KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER"}, chain)
}

func hasPrefix(chain string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(chain, prefix) })
}

// A jump is a rule from a built-in chain to one of the shared chains. Its text is exactly
// kube-proxy's, so that a kube-proxy that takes over does not add a second one.
type jump struct{ from, match, comment, to string }

func (j jump) rule() string {
	return fmt.Sprintf(`%s-m comment --comment "kubernetes %s" -j %s`, j.match, j.comment, j.to)
}

var natJumps = []jump{
	{"OUTPUT", "", "service portals", servicesChain},
	{"PREROUTING", "", "service portals", servicesChain},
	{"POSTROUTING", "", "postrouting rules", postroutingChain},
}

const isNew = "-m conntrack --ctstate NEW "

var filterJumps = []jump{
	{"INPUT", isNew, "externally-visible service portals", externalChain},
	{"FORWARD", isNew, "externally-visible service portals", externalChain},
	{"INPUT", "", "health check service ports", nodePortsChain},
	{"FORWARD", isNew, "service portals", servicesChain},
	{"OUTPUT", isNew, "service portals", servicesChain},
	{"FORWARD", "", "forwarding rules", forwardChain},
}

// newNAT returns the nat table without frontends.
func newNAT(family ipfamily.Family, settings service.Settings) *table {
	t := newTable("nat", natJumps)
	mark := settings.MasqueradeMark
	t.set(servicesChain, append([]string{"-j " + addressTree}, nodePortRules(family, settings, nodePortsChain)...))
	t.set(nodePortsChain, []string{"-j " + portTree})
	if loopback := excludedLoopback(family, settings); loopback != "" {
		t.set(nodePortsChain, []string{"! -d " + loopback + " -j " + portTree})
	}
	t.set(externalMasqChain, []string{markMasqJump})
	if family == ipfamily.IPv4 {
		t.set(externalMasqChain, []string{"-d 127.0.0.0/8 -g " + markMasqChain, markMasqJump})
	}
	t.set(markMasqChain, []string{fmt.Sprintf("-j MARK --or-mark %#x", mark)})
	t.set(postroutingChain, []string{
		hairpinJump,
		fmt.Sprintf("-m mark ! --mark %#x/%#x -j RETURN", mark, mark),
		// Clear the mark, or the packet would be masqueraded again once a tunnel has encapsulated it.
		fmt.Sprintf("-j MARK --xor-mark %#x", mark),
		"-j MASQUERADE --random-fully",
	})
	return t
}

// newFilter returns the filter table without frontends.
func newFilter(family ipfamily.Family, settings service.Settings) *table {
	t := newTable("filter", filterJumps)
	t.set(servicesChain, []string{"-j " + addressTree})
	external := []string{"-j " + addressTree}
	if loopback := excludedLoopback(family, settings); loopback != "" {
		external = append(external, "-d "+loopback+" -j RETURN")
	}
	t.set(externalChain, append(external, nodePortRules(family, settings, portTree)...))
	t.set(nodePortsChain, []string{"-j " + healthTree})
	var forward []string
	if !settings.TCPBeLiberal {
		// An invalid packet is not translated back, and its receiver would answer with a reset.
		forward = append(forward, "-m conntrack --ctstate INVALID -j DROP")
	}
	t.set(forwardChain, slices.Concat(forward, acceptForwarded(settings), []string{hairpinJump}))
	return t
}

// acceptForwarded lets masqueraded connections through a FORWARD chain that drops by default.
func acceptForwarded(settings service.Settings) []string {
	return []string{
		fmt.Sprintf("-m mark --mark %#x/%#x -j ACCEPT", settings.MasqueradeMark, settings.MasqueradeMark),
		"-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
	}
}

// nodePortRules returns the rules that send traffic for the NodePort addresses to a chain.
func nodePortRules(family ipfamily.Family, settings service.Settings, chain string) []string {
	var rules []string
	for _, prefix := range settings.NodePortPrefixes(family) {
		rules = append(rules, fmt.Sprintf("-d %s -m addrtype --dst-type LOCAL -j %s", prefix, chain))
	}
	return rules
}

// excludedLoopback returns the family's loopback range if it serves no NodePorts.
func excludedLoopback(family ipfamily.Family, settings service.Settings) string {
	switch {
	case family == ipfamily.IPv6:
		return "::1/128"
	case !settings.LocalhostNodePorts:
		return "127.0.0.0/8"
	}
	return ""
}
