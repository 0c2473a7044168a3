package compiler

import (
	"crypto/sha256"
	"fmt"
)

// An object is the definition of a chain or a set. Objects with one name are alike, so the kernel has one for them all.
type object struct {
	name string
	// Either chain or set is nil. membership is nil unless the set's elements are pods.
	chain      *Chain
	set        *Set
	membership *membership
	// uses are the objects that the chain refers to.
	uses []*object
}

// A membership says which pods are in a set.
type membership struct {
	group
	// With a port's name, each element has the number that its pod gives to that name.
	port      port
	localOnly bool
}

// digest is long enough that one tenant cannot find a definition with the name of another's.
func digest(definition ...any) string {
	hash := sha256.New()
	_, _ = fmt.Fprintln(hash, definition...) // a hash never fails
	return fmt.Sprintf("%x", hash.Sum(nil)[:10])
}

func newChain(prefix string, direction Direction, rules []Rule, uses []*object) *object {
	name := prefix + "-" + digest(direction, rules)
	return &object{name: name, chain: &Chain{name, direction, rules}, uses: uses}
}

func newPodSet(prefix string, kind SetKind, m membership) *object {
	name := prefix + "-" + digest(m.namespace, m.namespaces, m.pods, m.port.name, m.port.protocol, m.localOnly)
	return &object{name: name, set: &Set{Name: name, Kind: kind}, membership: &m}
}

// podChain returns the chain for the pods to which exactly these policies' chains apply. With none, it accepts all.
func podChain(direction Direction, policies []*object) *object {
	if len(policies) == 0 {
		return newChain(direction.String()+"-not-isolated", direction, []Rule{{}}, nil)
	}
	rules := make([]Rule, len(policies))
	for i, policy := range policies {
		rules[i].Jump = policy.name
	}
	return newChain(direction.String()+"-isolated", direction, rules, policies)
}

// policyChain has a rule for each peer, which jumps to a chain for the ports. So it grows with their sum, not their product.
func policyChain(p *Policy, direction Direction) *object {
	var rules []Rule
	var uses []*object
	for _, r := range p.rules[direction] {
		var peers []*object
		for _, g := range r.groups {
			peers = append(peers, newPodSet("peers", Addresses, membership{group: g}))
		}
		if len(r.blocks) > 0 {
			name := "blocks-" + digest(r.blocks)
			peers = append(peers, &object{name: name, set: &Set{name, AddressRanges, r.blocks}})
		}
		jump := ""
		if !r.anyPort {
			ports := portsChain(direction, r.ports)
			jump, uses = ports.name, append(uses, ports)
		}
		if r.anyPeer {
			rules = append(rules, Rule{Jump: jump})
		}
		for _, peer := range peers {
			rules, uses = append(rules, Rule{Peers: peer.name, Jump: jump}), append(uses, peer)
		}
	}
	// The kernel takes names of up to 255 bytes.
	return newChain(fmt.Sprintf("%s/%s/%.100s", direction, p.Namespace, p.Name), direction, rules, uses)
}

func portsChain(direction Direction, ports []port) *object {
	var rules []Rule
	var uses []*object
	for _, port := range ports {
		rule := Rule{Protocol: port.protocol, FirstPort: port.first, LastPort: port.last}
		if port.name != "" {
			// The name is the destination's, which for ingress is on this node.
			set := newPodSet("named-port", AddressesAndPorts, membership{port: port, localOnly: direction == Ingress})
			rule.Destinations, uses = set.name, append(uses, set)
		}
		rules = append(rules, rule)
	}
	return newChain("ports", direction, rules, uses)
}
