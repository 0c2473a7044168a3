package nftables

import (
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

const (
	servicesChain   = "services"
	rejectChain     = "no-endpoints"
	dropChain       = "no-local-endpoints"
	outOfRangeChain = "not-in-ranges"
	// ipvsChain accepts a connection, which IPVS then balances.
	ipvsChain = "to-ipvs"

	manglePriority, dnatPriority, snatPriority = -150, -100, 100
	statusDNAT                                 = 1 << 5 // IPS_DST_NAT
)

func (f family) addressMap() string  { return f.name + "-addresses" }
func (f family) portMap() string     { return f.name + "-node-ports" }
func (f family) serviceIPs() string  { return f.name + "-service-ips" }
func (f family) healthPorts() string { return f.name + "-health-check-ports" }
func (f family) hairpins() string    { return f.name + "-hairpins" }

// A layout decides what the table holds. It does no I/O.
type layout struct {
	service.Settings
	// forIPVS leaves the choice among a frontend's Backends to IPVS.
	forIPVS bool
	// nodeIPs, for IPVS, are the addresses that the node would have without Services.
	nodeIPs []netip.Addr
}

// base returns the table without frontends. The reject and drop rules are in the nat chains
// too, so that only a connection's first packet passes any rule about Services.
func (l layout) base() (sets []nfnl.Set, chains []nfnl.Chain) {
	var services, forward, postrouting []nfnl.Rule
	for _, f := range families() {
		sets = append(sets,
			nfnl.Set{Name: f.addressMap(), Key: []nfnl.Field{f.field, nfnl.ProtocolField(), nfnl.PortField()}, Verdicts: true},
			nfnl.Set{Name: f.portMap(), Key: []nfnl.Field{nfnl.ProtocolField(), nfnl.PortField()}, Verdicts: true},
			nfnl.Set{Name: f.serviceIPs(), Key: []nfnl.Field{f.field}},
			nfnl.Set{Name: f.hairpins(), Key: []nfnl.Field{f.field, f.field}})
		services = append(services, l.dispatch(f)...)
		hairpin := rule(f.address(f.source, first), f.address(f.destination, f.second()), in(f.hairpins()))
		redirected := conntrackHas(expr.CtKeySTATUS, statusDNAT)
		forward = append(forward, f.rule(conntrackHas(expr.CtKeySTATE, expr.CtStateBitNEW), hairpin, redirected, l.mark()))
		if l.forIPVS {
			redirected = fromNode(expr.CmpOpNeq) // IPVS sets no such status
			sets = append(sets, nfnl.Set{Name: f.healthPorts(), Key: []nfnl.Field{nfnl.ProtocolField(), nfnl.PortField()}})
		}
		postrouting = append(postrouting, f.rule(hairpin, redirected, l.mark()))
	}
	// Clear the mark, or the packet would be masqueraded again once a tunnel has encapsulated it.
	postrouting = append(postrouting,
		rule(meta(expr.MetaKeyMARK, first), anyBit(l.MasqueradeMark), changeMark(^l.MasqueradeMark, 0), clause{&expr.Masq{FullyRandom: true}}))

	enter := []nfnl.Rule{goTo(servicesChain)}
	chains = []nfnl.Chain{
		{Name: rejectChain, Rules: []nfnl.Rule{
			// A reset, because the kernel limits the rate of ICMP errors and some clients would get none.
			rule(protocolIs(service.TCP), clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}),
			{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}},
		}},
		{Name: dropChain, Rules: []nfnl.Rule{drop()}},
		{Name: outOfRangeChain, Rules: []nfnl.Rule{drop()}},
		{Name: servicesChain, Rules: services},
		{Name: "prerouting", Type: "nat", Hook: unix.NF_INET_PRE_ROUTING, Priority: dnatPriority, Rules: enter},
		{Name: "output", Type: "nat", Hook: unix.NF_INET_LOCAL_OUT, Priority: dnatPriority, Rules: enter},
		// A firewall that accepts what is marked for masquerade must find the mark on hairpins too.
		{Name: "forward-hairpins", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: manglePriority, Rules: forward},
		{Name: "postrouting", Type: "nat", Hook: unix.NF_INET_POST_ROUTING, Priority: snatPriority, Rules: postrouting},
	}
	if l.forIPVS {
		chains = append(chains, nfnl.Chain{Name: ipvsChain, Rules: []nfnl.Rule{accept()}})
	}
	return sets, chains
}

// dispatch returns the rules that find a connection's frontend.
func (l layout) dispatch(f family) []nfnl.Rule {
	rules := []nfnl.Rule{
		f.rule(f.address(f.destination, first), meta(expr.MetaKeyL4PROTO, f.second()), port(f.second()+1), lookUp(f.addressMap(), unix.NFT_REG_VERDICT)),
	}
	if l.forIPVS {
		// Some load balancers check a node's health at their own address.
		rules = append(rules, f.rule(meta(expr.MetaKeyL4PROTO, first), port(first+1), in(f.healthPorts()), toNode(), accept()))
	}
	// Traffic to a port that the Service lacks must not leave by the default route or, under
	// IPVS, reach a program that listens on all the node's addresses.
	rules = append(rules, f.rule(f.address(f.destination, first), in(f.serviceIPs()), goTo(rejectChain)))
	for _, prefix := range l.NodePortPrefixes(f.Family) {
		var served clause
		if prefix.Bits() > 0 {
			served = f.within(f.destination, expr.CmpOpEq, prefix)
		}
		rules = append(rules, f.rule(served, f.within(f.destination, expr.CmpOpNeq, f.loopback), toNode(),
			meta(expr.MetaKeyL4PROTO, first), port(first+1), lookUp(f.portMap(), unix.NFT_REG_VERDICT)))
	}
	return rules
}

// mark sets the masquerade bit of the packet mark.
func (l layout) mark() clause { return changeMark(^l.MasqueradeMark, l.MasqueradeMark) }
