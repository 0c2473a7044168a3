package compiler

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"keelson/internal/networkpolicy"
)

// These limit one policy. Each selector and named port can become a set with an element for every pod in the cluster.
const (
	maxSets    = 500
	maxEntries = 20_000
)

// A Direction is seen from the pod that a policy selects.
type Direction int

// The directions.
const (
	Ingress Direction = iota
	Egress
)

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// Directions lists both.
func Directions() [2]Direction { return [...]Direction{Ingress, Egress} }

// A Policy is a parsed NetworkPolicy.
type Policy struct {
	Namespace, Name string
	// Refusal says why the policy's rules were discarded, or is nil. It still isolates the pods that it selects.
	Refusal error
	Needs   Needs

	pods     selector
	isolates [2]bool
	rules    [2][]rule
}

// Needs says what must be watched beside the policies and this node's pods.
type Needs struct{ Pods, Namespaces bool }

// A rule allows what matches both one of its peers and one of its ports.
type rule struct {
	anyPeer, anyPort bool
	groups           []group
	blocks           []Range
	ports            []port
}

// A group selects pods.
type group struct {
	// namespace is empty if the selector namespaces applies.
	namespace        string
	namespaces, pods selector
}

func (g group) selects(pod *Pod, namespace Labels, namespaceKnown bool) bool {
	if g.namespace != "" {
		return g.namespace == pod.Namespace && g.pods.matches(pod.Labels)
	}
	// A selector such as "DoesNotExist" would match a namespace that has not been heard of.
	return (namespaceKnown || len(g.namespaces) == 0) && g.namespaces.matches(namespace) && g.pods.matches(pod.Labels)
}

// A port is a name or a range of numbers.
type port struct {
	protocol    Protocol
	name        string
	first, last uint16
}

// NewPolicy parses a policy that the API server has defaulted. A peer or port of a kind that is not known matches nothing.
func NewPolicy(from *networkpolicy.Policy) *Policy {
	p := &Policy{Namespace: from.Namespace, Name: from.Name, pods: newSelector(&from.Spec.PodSelector)}
	if p.isolates[Ingress] = slices.Contains(from.Spec.PolicyTypes, "Ingress"); p.isolates[Ingress] {
		for _, r := range from.Spec.Ingress {
			p.addRule(Ingress, r.From, r.Ports)
		}
	}
	if p.isolates[Egress] = slices.Contains(from.Spec.PolicyTypes, "Egress"); p.isolates[Egress] {
		for _, r := range from.Spec.Egress {
			p.addRule(Egress, r.To, r.Ports)
		}
	}
	sets, entries := 0, 0
	for _, r := range slices.Concat(p.rules[:]...) {
		sets += len(r.groups) + min(len(r.blocks), 1)
		entries += 1 + len(r.blocks) + len(r.ports)
		for _, port := range r.ports {
			sets += min(len(port.name), 1)
		}
	}
	if sets > maxSets {
		p.Refusal = fmt.Errorf("it has %d selectors of peers, named ports and rules with an ipBlock, and the limit is %d", sets, maxSets)
	} else if entries > maxEntries {
		p.Refusal = fmt.Errorf("it has %d rules, ports and address ranges, and the limit is %d", entries, maxEntries)
	}
	if p.Refusal != nil {
		p.rules, p.Needs = [2][]rule{}, Needs{}
	}
	return p
}

func (p *Policy) addRule(direction Direction, peers []networkpolicy.Peer, ports []networkpolicy.Port) {
	r := rule{anyPeer: len(peers) == 0, anyPort: len(ports) == 0}
	for _, peer := range peers {
		switch {
		case peer.IPBlock != nil:
			ranges, err := blockRanges(peer.IPBlock)
			if err != nil {
				p.Refusal = fmt.Errorf("%s rule %d: ipBlock: %w", direction, len(p.rules[direction])+1, err)
			}
			r.blocks = append(r.blocks, ranges...)
		case peer.NamespaceSelector != nil:
			g := group{namespaces: newSelector(peer.NamespaceSelector), pods: newSelector(peer.PodSelector)}
			r.groups, p.Needs.Namespaces = append(r.groups, g), p.Needs.Namespaces || len(g.namespaces) > 0
		case peer.PodSelector != nil:
			r.groups = append(r.groups, group{namespace: p.Namespace, pods: newSelector(peer.PodSelector)})
		}
	}
	r.blocks = merge(r.blocks)
	p.Needs.Pods = p.Needs.Pods || len(r.groups) > 0
	for _, from := range ports {
		protocol, known := ParseProtocol(from.Protocol)
		switch {
		case !known:
		case from.Port == nil:
			r.ports = append(r.ports, port{protocol: protocol, last: 1<<16 - 1})
		case from.Port.Type == intstr.String:
			r.ports = append(r.ports, port{protocol: protocol, name: from.Port.StrVal})
			p.Needs.Pods = p.Needs.Pods || direction == Egress
		default:
			r.ports = append(r.ports, port{protocol: protocol, first: uint16(from.Port.IntVal), last: uint16(ptr.Deref(from.EndPort, from.Port.IntVal))})
		}
	}
	p.rules[direction] = append(p.rules[direction], r)
}
