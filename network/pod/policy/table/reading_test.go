package table

import (
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// A reading is the API's documentation, applied to the objects as they are. It shares no code with the compiler.
type reading struct {
	policies   map[string]*networkingv1.NetworkPolicy
	namespaces map[string]labels.Set
}

// An end has no pod if its address is no pod's.
type end struct {
	pod     *v1.Pod
	address netip.Addr
}

func selects(selector *metav1.LabelSelector, set labels.Set) bool {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		panic(err)
	}
	return parsed.Matches(set)
}

// allows judges for the source with PolicyTypeEgress, and for the destination with PolicyTypeIngress.
func (r reading) allows(kind networkingv1.PolicyType, from, to end, protocol v1.Protocol, port int32) bool {
	own, other := to, from
	if kind == networkingv1.PolicyTypeEgress {
		own, other = from, to
	}
	isolated := false
	for _, policy := range r.policies {
		if own.pod == nil || policy.Namespace != own.pod.Namespace || !selects(&policy.Spec.PodSelector, own.pod.Labels) || !slices.Contains(policy.Spec.PolicyTypes, kind) {
			continue
		}
		isolated = true
		matches := func(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) bool {
			return (len(peers) == 0 || slices.ContainsFunc(peers, func(p networkingv1.NetworkPolicyPeer) bool { return r.isPeer(policy, p, other) })) &&
				(len(ports) == 0 || slices.ContainsFunc(ports, func(p networkingv1.NetworkPolicyPort) bool { return isPort(p, to.pod, protocol, port) }))
		}
		for _, rule := range policy.Spec.Ingress {
			if kind == networkingv1.PolicyTypeIngress && matches(rule.From, rule.Ports) {
				return true
			}
		}
		for _, rule := range policy.Spec.Egress {
			if kind == networkingv1.PolicyTypeEgress && matches(rule.To, rule.Ports) {
				return true
			}
		}
	}
	return !isolated
}

func (r reading) isPeer(policy *networkingv1.NetworkPolicy, peer networkingv1.NetworkPolicyPeer, e end) bool {
	within := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(e.address) }
	switch {
	case peer.IPBlock != nil:
		return within(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, within)
	case e.pod == nil, peer.PodSelector != nil && !selects(peer.PodSelector, e.pod.Labels):
		return false
	case peer.NamespaceSelector == nil:
		return e.pod.Namespace == policy.Namespace
	default:
		return selects(peer.NamespaceSelector, r.namespaces[e.pod.Namespace])
	}
}

func isPort(p networkingv1.NetworkPolicyPort, destination *v1.Pod, protocol v1.Protocol, port int32) bool {
	switch {
	case *p.Protocol != protocol:
		return false
	case p.Port == nil:
		return true
	case p.Port.Type == intstr.String:
		return destination != nil && slices.Contains(destination.Spec.Containers[0].Ports, v1.ContainerPort{Name: p.Port.StrVal, Protocol: protocol, ContainerPort: port})
	case p.EndPort != nil:
		return p.Port.IntVal <= port && port <= *p.EndPort
	default:
		return p.Port.IntVal == port
	}
}
