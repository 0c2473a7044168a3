package table

import (
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"keelson/internal/nfnl"
	"keelson/network/pod/policy/compiler"
)

// Bridge is the link of the built-in network's pods, and of flannel's. An address on it that is not in the set of pods is closed.
const Bridge = "cni0"

// closedReason is a reason to drop packets, as each compiler.Direction is. Each reason has a chain with a counter.
const closedReason = "closed"

const (
	hairpinsSet    = "hairpins"
	neighbourChain = "neighbour-discovery"

	// preroutingPriority is after conntrack.
	preroutingPriority = -150
	// filterPriority is after Services have been translated, and before sources are masqueraded.
	filterPriority = -10
	// inputPriority is after IPVS has taken its connections, which then pass the output hook with their backend's address.
	inputPriority = 110
)

func reasons() []string {
	return []string{compiler.Ingress.String(), compiler.Egress.String(), closedReason}
}

func dropChain(reason string) string { return "drop-" + reason }

func baseSets() (sets []nfnl.Set) {
	for _, f := range families() {
		sets = append(sets,
			nfnl.Set{Name: f.prefix + compiler.PodsSet, Key: []nfnl.Field{f.field}},
			nfnl.Set{Name: f.prefix + hairpinsSet, Key: []nfnl.Field{f.field, f.field}},
			nfnl.Set{Name: f.prefix + compiler.Ingress.String(), Key: []nfnl.Field{f.field}, Verdicts: true},
			nfnl.Set{Name: f.prefix + compiler.Egress.String(), Key: []nfnl.Field{f.field}, Verdicts: true})
	}
	return sets
}

// baseChains returns the chains that are the same for any policies. dropped holds the first values of the counters.
//
// A hook has one chain for each direction, since a verdict of accept ends only its own chain.
func baseChains(dropped map[string]uint64) []nfnl.Chain {
	var hairpins, fromClosed, toClosed, ipvsToClosed []nfnl.Rule
	var dispatch [2][]nfnl.Rule
	for _, f := range families() {
		hairpins = append(hairpins, rule(f.is(), f.load(f.source, first), f.load(f.destination, f.second()), f.in(hairpinsSet), accept()))
		closed := func(link expr.MetaKey, address uint32) clause {
			return rule(onBridge(link), f.is(), f.load(address, first), f.notIn(compiler.PodsSet))
		}
		drop := goTo(dropChain(closedReason))
		fromClosed = append(fromClosed, rule(closed(expr.MetaKeyIIFNAME, f.source), drop))
		toClosed = append(toClosed, rule(closed(expr.MetaKeyOIFNAME, f.destination), drop))
		ipvsToClosed = append(ipvsToClosed, rule(closed(expr.MetaKeyOIFNAME, f.destination), fromNode(expr.CmpOpNeq), drop))
		for _, direction := range compiler.Directions() {
			own, _ := f.ends(direction)
			// The drop does not depend on the map. A packet that is in the table during a commit can miss an element
			// or find a chain empty, and must not pass for that.
			dispatch[direction] = append(dispatch[direction],
				rule(f.is(), f.load(own, first), f.verdictOf(direction.String())),
				rule(f.is(), f.load(own, first), f.in(compiler.PodsSet), goTo(dropChain(direction.String()))))
		}
	}
	drops := func(reason string, exceptions ...nfnl.Rule) nfnl.Chain {
		return nfnl.Chain{Name: dropChain(reason), Rules: slices.Concat(exceptions, []nfnl.Rule{
			jump(neighbourChain), {&expr.Counter{Packets: dropped[reason]}, &expr.Verdict{Kind: expr.VerdictDrop}},
		})}
	}
	hook := func(name string, number uint32, priority int32, rules ...[]nfnl.Rule) nfnl.Chain {
		return nfnl.Chain{Name: name, Type: "filter", Hook: number, Priority: priority, Rules: slices.Concat(rules...)}
	}
	known, own := []nfnl.Rule{rule(established(), accept())}, []nfnl.Rule{rule(fromNode(expr.CmpOpEq), accept())}
	return []nfnl.Chain{
		{Name: neighbourChain, Rules: neighbourDiscovery()},
		drops(compiler.Ingress.String(), hairpins...),
		drops(compiler.Egress.String(), hairpins...),
		// A static pod may run while its address is closed, and must answer its probes.
		drops(closedReason, rule(isReply(), toNode(), accept())),
		// A closed address is checked before conntrack's entries, which may be those of its last pod.
		hook("prerouting", unix.NF_INET_PRE_ROUTING, preroutingPriority, fromClosed),
		hook("forward-egress", unix.NF_INET_FORWARD, filterPriority, known, dispatch[compiler.Egress]),
		hook("forward-ingress", unix.NF_INET_FORWARD, filterPriority+1, toClosed, known, dispatch[compiler.Ingress]),
		hook("input-egress", unix.NF_INET_LOCAL_IN, inputPriority, known, dispatch[compiler.Egress]),
		hook("output-egress", unix.NF_INET_LOCAL_OUT, filterPriority, known, own, dispatch[compiler.Egress]),
		hook("output-ingress", unix.NF_INET_LOCAL_OUT, filterPriority+1, ipvsToClosed, known, own, dispatch[compiler.Ingress]),
	}
}

// neighbourDiscovery accepts what IPv6 needs in place of ARP. The hop limits show that a packet has not been routed.
func neighbourDiscovery() (rules []nfnl.Rule) {
	const listenerReport, listenerDone, solicitation, advertisement, listenerReportV2 = 131, 132, 135, 136, 143
	for _, m := range []struct{ kind, hopLimit byte }{{solicitation, 255}, {advertisement, 255}, {listenerReport, 1}, {listenerDone, 1}, {listenerReportV2, 1}} {
		rules = append(rules, rule(meta(expr.MetaKeyNFPROTO, unix.NFPROTO_IPV6), meta(expr.MetaKeyL4PROTO, unix.IPPROTO_ICMPV6),
			header(expr.PayloadBaseTransportHeader, 0, 1, first), equals(m.kind), header(expr.PayloadBaseNetworkHeader, 7, 1, first), equals(m.hopLimit), accept()))
	}
	return rules
}
