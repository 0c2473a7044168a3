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

// affinityPrefix starts the name of an affinity set, which holds the clients of one backend.
const affinityPrefix = "clients-"

// copyLimit is the longest list of backends that is copied for each address of a Service
// port. A longer list is shared, which takes a chain and a map of its own.
const copyLimit = 8

// objects are the sets, chains and elements that one frontend needs. The name of a chain
// or a set determines its definition, so similar frontends use the same ones, and
// most frontends add only elements.
type objects struct {
	sets []set
	// chains is ordered so that each comes after the chains that it jumps to.
	chains []chain
	// own are elements that no other frontend has. Other frontends may need the common ones too.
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

type objectBuilder struct {
	layout
	objects
	frontend service.Frontend
	family   family
}

// objectsFor implements the steps that service.Frontend documents.
func (l layout) objectsFor(frontend service.Frontend) objects {
	b := &objectBuilder{layout: l, frontend: frontend, family: familyOf(frontend.Family())}
	if frontend.Kind == service.HealthCheck {
		// An accept here cannot overrule another table's drop. It only bypasses this table's reject.
		if l.forIPVS {
			b.own = append(b.own, nfnl.Element{Set: b.family.healthPorts(), Key: protocolBytes(frontend.Protocol) + portBytes(frontend.Port)})
		}
		return b.objects
	}
	entry := nfnl.Element{
		Set: b.family.addressMap(), Key: ipBytes(frontend.IP) + protocolBytes(frontend.Protocol) + portBytes(frontend.Port),
		Chain: rejectChain, Comment: comment(frontend.Service),
	}
	if frontend.OnNode() {
		entry.Set = b.family.portMap()
	}
	if !frontend.Rejects() {
		entry.Chain = b.rangesChain(b.sourceChain())
	}
	b.own = append(b.own, entry)
	if frontend.Kind == service.ClusterIP || l.forIPVS && !frontend.OnNode() && !slices.Contains(l.nodeIPs, frontend.IP) {
		b.common = append(b.common, nfnl.Element{Set: b.family.serviceIPs(), Key: ipBytes(frontend.IP)})
	}
	for _, backend := range slices.Concat(frontend.Backends, frontend.InCluster) {
		if backend.Hairpin {
			b.common = append(b.common, nfnl.Element{Set: b.family.hairpins(), Key: strings.Repeat(ipBytes(backend.IP), 2)})
		}
	}
	return b.objects
}

func (b *objectBuilder) chain(name string, rules func() []nfnl.Rule) string {
	b.chains = append(b.chains, chain{name, rules})
	return name
}

// rangesChain returns a chain that sends clients in the source ranges to next, and drops the others.
func (b *objectBuilder) rangesChain(next string) string {
	f, ranges := b.family, b.frontend.SourceRanges
	if len(ranges) == 0 {
		return next
	}
	only := func(ranges []netip.Prefix, otherwise string) string {
		return b.chain("ranges-"+hash(fmt.Sprint(ranges, next, otherwise)), func() (rules []nfnl.Rule) {
			for _, clients := range ranges {
				rules = append(rules, f.rule(f.within(f.source, expr.CmpOpEq, clients), goTo(next)))
			}
			return append(rules, goTo(otherwise))
		})
	}
	// A Service's load balancers differ in their own address alone, and share the chain for the rest.
	if at := slices.Index(ranges, netip.PrefixFrom(b.frontend.IP, b.frontend.IP.BitLen())); at >= 0 {
		return only(ranges[at:at+1], only(slices.Delete(slices.Clone(ranges), at, at+1), outOfRangeChain))
	}
	return only(ranges, outOfRangeChain)
}

// sourceChain returns a chain that masquerades or diverts a connection by where it comes from.
func (b *objectBuilder) sourceChain() string {
	f, next := b.family, dropChain
	if len(b.frontend.Backends) > 0 {
		if next = ipvsChain; !b.forIPVS || b.frontend.Affinity > 0 {
			next = b.pick("", b.frontend.Backends)
		}
	}
	switch {
	case b.frontend.KeepsSource() && len(b.frontend.InCluster) > 0:
		inCluster := b.pick("in-cluster-", b.frontend.InCluster)
		return b.chain("local/"+next+"/"+inCluster, func() (rules []nfnl.Rule) {
			if pod := f.fromPod(expr.CmpOpEq, b.Pods); pod != nil {
				rules = append(rules, f.rule(pod, goTo(inCluster)))
			}
			return append(rules, rule(fromNode(expr.CmpOpEq), b.mark(), goTo(inCluster)), goTo(next))
		})
	case b.frontend.KeepsSource() || next == dropChain:
		return next
	case b.frontend.Kind != service.ClusterIP || b.MasqueradeAll:
		return b.chain("masquerade/"+next, func() []nfnl.Rule { return []nfnl.Rule{rule(b.mark(), goTo(next))} })
	}
	return b.chain(f.name+"-cluster-ip/"+next, func() (rules []nfnl.Rule) {
		if notPod := f.fromPod(expr.CmpOpNeq, b.Pods); notPod != nil {
			rules = append(rules, f.rule(notPod, b.mark()))
		} else if b.forIPVS {
			// The node holds the cluster IP, and so uses it as its source.
			rules = append(rules, rule(fromNode(expr.CmpOpEq), b.mark()))
		}
		return append(rules, goTo(next))
	})
}

// pick returns a chain that sends a connection to one of the backends. Frontends with the same
// number of backends share a chain and a map. One map for all would work, but the kernel
// validates every element of a map when a new chain starts to use it.
func (b *objectBuilder) pick(role string, backends []service.Backend) string {
	if b.frontend.Affinity > 0 {
		return b.pickWithAffinity(backends)
	} else if b.frontend.Kind != service.ClusterIP && len(backends) > copyLimit {
		return b.pickFromShared(backends)
	}
	f, address, n := b.family, b.frontend.Address, len(backends)
	key, place := []nfnl.Field{f.field, nfnl.PortField(), nfnl.IndexField(n)}, "-"
	if address.OnNode() {
		key, place = key[1:], "-node-port-"
	}
	name := f.name + "-" + address.Protocol.String() + place + role + "one-of-" + strconv.Itoa(n)
	b.sets = append(b.sets, set{Set: nfnl.Set{Name: name, Key: key, Value: []nfnl.Field{f.field, nfnl.PortField()}}})
	prefix := ipBytes(address.IP) + portBytes(address.Port)
	b.own = slices.Grow(b.own, n+1)
	for i, backend := range backends {
		b.own = append(b.own, nfnl.Element{Set: name, Key: prefix + string(native(uint32(i))), Value: ipBytes(backend.IP) + portBytes(backend.Port)})
	}
	return b.chain(name, func() []nfnl.Rule {
		load := rule(f.address(f.destination, first), port(f.second()), random(n, f.second()+1))
		if address.OnNode() {
			load = rule(port(first), random(n, first+1))
		}
		// During a commit the lookup may miss. Drop the packet, so that the client sends it
		// again. If it passed, it would leave a conntrack entry without a translation.
		return []nfnl.Rule{f.rule(protocolIs(address.Protocol), load, lookUp(name, first), f.dnat()), drop()}
	})
}

// pickFromShared uses a map that is named for its backends, so all addresses that have those share it.
func (b *objectBuilder) pickFromShared(backends []service.Backend) string {
	f, protocol, n := b.family, b.frontend.Protocol, len(backends)
	var list []byte
	for _, backend := range backends {
		list = backend.AddrPort().AppendTo(append(list, ' '))
	}
	name := f.name + "-" + protocol.String() + "-backends-" + hash(string(list))
	b.sets = append(b.sets, set{
		nfnl.Set{Name: name, Key: []nfnl.Field{nfnl.IndexField(n)}, Value: []nfnl.Field{f.field, nfnl.PortField()}},
		func() (elements []nfnl.Element) {
			for i, backend := range backends {
				elements = append(elements, nfnl.Element{Set: name, Key: string(native(uint32(i))), Value: ipBytes(backend.IP) + portBytes(backend.Port)})
			}
			return elements
		},
	})
	return b.chain(name, func() []nfnl.Rule {
		return []nfnl.Rule{f.rule(protocolIs(protocol), random(n, first), lookUp(name, first), f.dnat()), drop()}
	})
}

// pickWithAffinity keeps a set of clients for each backend, so that the kernel
// forgets a backend's clients when it goes, and no others.
func (b *objectBuilder) pickWithAffinity(backends []service.Backend) string {
	f, frontend := b.family, b.frontend
	var sets []string
	for _, backend := range backends {
		name := affinityPrefix + hash(fmt.Sprint(frontend.Service, frontend.Protocol, frontend.Affinity, backend.AddrPort()))
		sets = append(sets, name)
		b.sets = append(b.sets, set{Set: nfnl.Set{Name: name, Key: []nfnl.Field{f.field}, Dynamic: true}})
	}
	return b.chain("affinity-"+hash(fmt.Sprint(sets)), func() []nfnl.Rule {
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

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%x", sum[:10])
}

// comment returns a name for an element's comment, or "" if nft could not print it and read it back.
func comment(name string) string {
	const limit = 127
	if len(name) > limit || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || r == '"' }) {
		return ""
	}
	return name
}
