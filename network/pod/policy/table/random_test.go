package table

import (
	"math/rand/v2"
	"net/netip"

	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

var (
	protocols = []v1.Protocol{v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP}
	// The last port differs from the first in its high byte.
	ports = []int32{80, 81, 336}
)

// A generator makes objects from few names, so that they often meet.
type generator struct {
	*rand.Rand
	addresses []netip.Addr
}

func pick[T any](g generator, values ...T) T { return values[g.IntN(len(values))] }

func some[T any](g generator, most int, one func() T) (values []T) {
	for range g.IntN(most + 1) {
		values = append(values, one())
	}
	return values
}

func (g generator) namespace() string { return pick(g, "red", "red", "blue") }

func (g generator) labels() map[string]string {
	labels := map[string]string{}
	for range g.IntN(3) {
		labels[pick(g, "a", "b")] = pick(g, "1", "2")
	}
	return labels
}

func (g generator) selector() *metav1.LabelSelector {
	key := pick(g, "a", "b")
	expression := func(operator metav1.LabelSelectorOperator, values ...string) *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: key, Operator: operator, Values: values}}}
	}
	return pick(g, &metav1.LabelSelector{}, &metav1.LabelSelector{}, &metav1.LabelSelector{MatchLabels: g.labels()},
		expression(metav1.LabelSelectorOpIn, "1", "2"), expression(metav1.LabelSelectorOpNotIn, "1"),
		expression(metav1.LabelSelectorOpExists), expression(metav1.LabelSelectorOpDoesNotExist))
}

func (g generator) pod() *v1.Pod {
	var named []v1.ContainerPort
	for _, name := range []string{"http", "dns"} {
		if g.IntN(4) > 0 {
			named = append(named, v1.ContainerPort{Name: name, Protocol: pick(g, protocols...), ContainerPort: pick(g, ports...)})
		}
	}
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: g.namespace(), Labels: g.labels()}, Spec: v1.PodSpec{Containers: []v1.Container{{Ports: named}}}}
}

func (g generator) prefix(shorterBy ...int) string {
	address := pick(g, g.addresses...)
	return netip.PrefixFrom(address, max(address.BitLen()-pick(g, shorterBy...), 0)).Masked().String()
}

func (g generator) peer() networkingv1.NetworkPolicyPeer {
	return pick(g,
		networkingv1.NetworkPolicyPeer{PodSelector: g.selector()},
		networkingv1.NetworkPolicyPeer{NamespaceSelector: g.selector()},
		networkingv1.NetworkPolicyPeer{NamespaceSelector: g.selector(), PodSelector: g.selector()},
		networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: g.prefix(0, 1, 8, 24, 128, 128), Except: some(g, 3, func() string { return g.prefix(0, 0, 1, 8) })}})
}

func (g generator) port() networkingv1.NetworkPolicyPort {
	port := pick(g,
		networkingv1.NetworkPolicyPort{},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(pick(g, ports...)))},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(pick[int32](g, 1, 80, 81))), EndPort: new(pick[int32](g, 81, 335, 336, 65535))},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromString("http"))},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromString("dns"))})
	port.Protocol = new(pick(g, protocols...))
	return port
}

func (g generator) policy() *networkingv1.NetworkPolicy {
	const in, out = networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Namespace: g.namespace(), Name: pick(g, "one", "two", "three")},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *g.selector(),
			PolicyTypes: pick(g, []networkingv1.PolicyType{in}, []networkingv1.PolicyType{out}, []networkingv1.PolicyType{in, out}),
			Ingress: some(g, 2, func() networkingv1.NetworkPolicyIngressRule {
				return networkingv1.NetworkPolicyIngressRule{From: some(g, 3, g.peer), Ports: some(g, 3, g.port)}
			}),
			Egress: some(g, 2, func() networkingv1.NetworkPolicyEgressRule {
				return networkingv1.NetworkPolicyEgressRule{To: some(g, 3, g.peer), Ports: some(g, 3, g.port)}
			}),
		},
	}
}
