package nftables

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// affinityPrefix starts the name of a set of the clients that stay with one backend.
const affinityPrefix = "clients-"

// copyLimit is the longest list of backends that each of a Service port's addresses has a
// copy of. A longer one is shared, at the price of a chain and a map of its own.
const copyLimit = 8

// A share is what one frontend needs in the table. The name of a chain or a set
// determines its definition, so frontends that are alike use the same ones, and
// most add nothing but elements.
type share struct {
	sets []set
	// chains come after those that they lead to.
	chains []chain
	// own are elements that no other frontend has; common ones others may.
	own, common []nfnl.Element
}

// A set's elements, if its name determines them, are built only when it is not in the table yet.
type set struct {
	nfnl.Set
	elements func() []nfnl.Element
}

// A chain's rules are built only when it is not in the table yet.
type chain struct {
	name  string
	rules func() []nfnl.Rule
}

type planner struct {
	layout
	share
	frontend service.Frontend
	family   family
}

// shareOf follows the steps that service.Frontend lists.
func (l layout) shareOf(frontend service.Frontend) share {
	p := &planner{layout: l, frontend: frontend, family: familyOf(frontend.Family())}
	if frontend.Kind == service.HealthCheck {
		// Accepting it would not overrule another table's drop, only a refusal of this one's.
		if l.forIPVS {
			p.own = append(p.own, nfnl.Element{Set: p.family.healthPorts(), Key: protocolBytes(frontend.Protocol) + portBytes(frontend.Port)})
		}
		return p.share
	}
	entry := nfnl.Element{
		Set: p.family.addressMap(), Key: ipBytes(frontend.IP) + protocolBytes(frontend.Protocol) + portBytes(frontend.Port),
		Chain: rejectChain, Comment: comment(frontend.Service),
	}
	if frontend.OnNode() {
		entry.Set = p.family.portMap()
	}
	if !frontend.Rejects() {
		entry.Chain = p.guard(p.bySource())
	}
	p.own = append(p.own, entry)
	if frontend.Kind == service.ClusterIP || l.forIPVS && !frontend.OnNode() && !slices.Contains(l.nodeIPs, frontend.IP) {
		p.common = append(p.common, nfnl.Element{Set: p.family.serviceIPs(), Key: ipBytes(frontend.IP)})
	}
	for _, backend := range slices.Concat(frontend.Backends, frontend.InCluster) {
		if backend.Hairpin {
			p.common = append(p.common, nfnl.Element{Set: p.family.hairpins(), Key: strings.Repeat(ipBytes(backend.IP), 2)})
		}
	}
	return p.share
}

func (p *planner) chain(name string, rules func() []nfnl.Rule) string {
	p.chains = append(p.chains, chain{name, rules})
	return name
}

// guard lets only the source ranges on to the next chain.
func (p *planner) guard(next string) string {
	f, ranges := p.family, p.frontend.SourceRanges
	if len(ranges) == 0 {
		return next
	}
	only := func(ranges []netip.Prefix, otherwise string) string {
		return p.chain("ranges-"+digest(fmt.Sprint(ranges, next, otherwise)), func() (rules []nfnl.Rule) {
			for _, clients := range ranges {
				rules = append(rules, f.rule(f.within(f.source, expr.CmpOpEq, clients), goTo(next)))
			}
			return append(rules, goTo(otherwise))
		})
	}
	// A Service's load balancers differ in their own address alone, and share the chain for the rest.
	if at := slices.Index(ranges, netip.PrefixFrom(p.frontend.IP, p.frontend.IP.BitLen())); at >= 0 {
		return only(ranges[at:at+1], only(slices.Delete(slices.Clone(ranges), at, at+1), strangersChain))
	}
	return only(ranges, strangersChain)
}

// bySource masquerades or diverts a connection by where it comes from.
func (p *planner) bySource() string {
	f, next := p.family, dropChain
	if len(p.frontend.Backends) > 0 {
		if next = balancerChain; !p.forIPVS || p.frontend.Affinity > 0 {
			next = p.pick("", p.frontend.Backends)
		}
	}
	switch {
	case p.frontend.KeepsSource() && len(p.frontend.InCluster) > 0:
		inCluster := p.pick("in-cluster-", p.frontend.InCluster)
		return p.chain("local/"+next+"/"+inCluster, func() (rules []nfnl.Rule) {
			if pod := f.fromPod(expr.CmpOpEq, p.Pods); pod != nil {
				rules = append(rules, f.rule(pod, goTo(inCluster)))
			}
			return append(rules, rule(fromNode(expr.CmpOpEq), p.mark(), goTo(inCluster)), goTo(next))
		})
	case p.frontend.KeepsSource() || next == dropChain:
		return next
	case p.frontend.Kind != service.ClusterIP || p.MasqueradeAll:
		return p.chain("masquerade/"+next, func() []nfnl.Rule { return []nfnl.Rule{rule(p.mark(), goTo(next))} })
	}
	return p.chain(f.name+"-cluster-ip/"+next, func() (rules []nfnl.Rule) {
		if stranger := f.fromPod(expr.CmpOpNeq, p.Pods); stranger != nil {
			rules = append(rules, f.rule(stranger, p.mark()))
		} else if p.forIPVS {
			// The node holds the cluster IP, and so uses it as its source.
			rules = append(rules, rule(fromNode(expr.CmpOpEq), p.mark()))
		}
		return append(rules, goTo(next))
	})
}

// pick sends a connection to one of the backends. Frontends with as many backends
// share a chain and a map. One map for all would do, but the kernel checks each
// element of a map when a new chain starts to use it.
func (p *planner) pick(role string, backends []service.Backend) string {
	if p.frontend.Affinity > 0 {
		return p.pickWithAffinity(backends)
	} else if p.frontend.Kind != service.ClusterIP && len(backends) > copyLimit {
		return p.pickFromShared(backends)
	}
	f, address, n := p.family, p.frontend.Address, len(backends)
	key, place := []nfnl.Field{f.field, nfnl.PortField(), nfnl.IndexField(n)}, "-"
	if address.OnNode() {
		key, place = key[1:], "-node-port-"
	}
	name := f.name + "-" + address.Protocol.String() + place + role + "one-of-" + strconv.Itoa(n)
	p.sets = append(p.sets, set{Set: nfnl.Set{Name: name, Key: key, Value: []nfnl.Field{f.field, nfnl.PortField()}}})
	prefix := ipBytes(address.IP) + portBytes(address.Port)
	p.own = slices.Grow(p.own, n+1)
	for i, backend := range backends {
		p.own = append(p.own, nfnl.Element{Set: name, Key: prefix + string(native(uint32(i))), Value: ipBytes(backend.IP) + portBytes(backend.Port)})
	}
	return p.chain(name, func() []nfnl.Rule {
		load := rule(f.address(f.destination, first), port(f.second()), random(n, f.second()+1))
		if address.OnNode() {
			load = rule(port(first), random(n, first+1))
		}
		// A packet that crosses a commit may miss. Dropped, it is sent again;
		// let through, it would leave a conntrack entry without a translation.
		return []nfnl.Rule{f.rule(protocolIs(address.Protocol), load, lookUp(name, first), f.dnat()), drop()}
	})
}

// pickFromShared uses a map that is named for its backends, so all addresses that have those share it.
func (p *planner) pickFromShared(backends []service.Backend) string {
	f, protocol, n := p.family, p.frontend.Protocol, len(backends)
	var list []byte
	for _, backend := range backends {
		list = backend.AddrPort().AppendTo(append(list, ' '))
	}
	name := f.name + "-" + protocol.String() + "-backends-" + digest(string(list))
	p.sets = append(p.sets, set{
		nfnl.Set{Name: name, Key: []nfnl.Field{nfnl.IndexField(n)}, Value: []nfnl.Field{f.field, nfnl.PortField()}},
		func() (elements []nfnl.Element) {
			for i, backend := range backends {
				elements = append(elements, nfnl.Element{Set: name, Key: string(native(uint32(i))), Value: ipBytes(backend.IP) + portBytes(backend.Port)})
			}
			return elements
		},
	})
	return p.chain(name, func() []nfnl.Rule {
		return []nfnl.Rule{f.rule(protocolIs(protocol), random(n, first), lookUp(name, first), f.dnat()), drop()}
	})
}

// pickWithAffinity keeps a set of clients for each backend, so that the kernel
// forgets a backend's clients when it goes, and no others.
func (p *planner) pickWithAffinity(backends []service.Backend) string {
	f, frontend := p.family, p.frontend
	var sets []string
	for _, backend := range backends {
		name := affinityPrefix + digest(fmt.Sprint(frontend.Service, frontend.Protocol, frontend.Affinity, backend.AddrPort()))
		sets = append(sets, name)
		p.sets = append(p.sets, set{Set: nfnl.Set{Name: name, Key: []nfnl.Field{f.field}, Dynamic: true}})
	}
	return p.chain("affinity-"+digest(fmt.Sprint(sets)), func() []nfnl.Rule {
		client, protocol := f.address(f.source, first), protocolIs(frontend.Protocol)
		var returning, fresh, overflow []nfnl.Rule
		for i, backend := range backends {
			remember := rule(client, clause{&expr.Dynset{SrcRegKey: first, SetName: sets[i], Operation: unix.NFT_DYNSET_OP_UPDATE, Timeout: frontend.Affinity}})
			chosen := rule(random(len(backends)-i, first), compare(expr.CmpOpEq, native(0)...))
			returning = append(returning, f.rule(protocol, client, in(sets[i]), remember, f.dnatTo(backend)))
			fresh = append(fresh, f.rule(protocol, chosen, remember, f.dnatTo(backend)))
			// When the sets are full, new clients are served without affinity.
			overflow = append(overflow, f.rule(protocol, chosen, f.dnatTo(backend)))
		}
		return slices.Concat(returning, fresh, overflow)
	})
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%x", sum[:10])
}

// comment leaves out a name that nft could not print and read back.
func comment(name string) string {
	const limit = 127
	if len(name) > limit || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || r == '"' }) {
		return ""
	}
	return name
}
