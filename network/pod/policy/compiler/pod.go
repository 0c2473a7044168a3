package compiler

import (
	"cmp"
	"net/netip"
	"slices"
	"unique"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// A Pod is all that policies can ask about a pod. It is not changed once a Compiler has it.
type Pod struct {
	Namespace string
	Labels    Labels
	Addresses []netip.Addr
	// Unknown is true for a pod of this node whose labels are not known. It is nobody's peer, and is allowed nothing.
	Unknown bool
	ports   []unique.Handle[namedPort]
}

type namedPort struct {
	name     string
	protocol Protocol
	number   uint16
}

// NewPod keeps a pod's labels and named ports, with the addresses that parse.
func NewPod(pod *v1.Pod, addresses []string) *Pod {
	p := &Pod{Namespace: unique.Make(pod.Namespace).Value(), Labels: NewLabels(pod.Labels)}
	for _, text := range addresses {
		if address, err := netip.ParseAddr(text); err == nil && !slices.Contains(p.Addresses, address.Unmap()) {
			p.Addresses = append(p.Addresses, address.Unmap())
		}
	}
	// Of two ports with one name, an app container's comes before a sidecar's, as it does for a Service.
	for _, wanted := range []podspec.Role{podspec.App, podspec.Sidecar} {
		for c, role := range podspec.Containers(pod) {
			for _, port := range c.Ports {
				if protocol, known := ParseProtocol(port.Protocol); known && role == wanted && port.Name != "" {
					p.ports = append(p.ports, unique.Make(namedPort{port.Name, protocol, uint16(port.ContainerPort)}))
				}
			}
		}
	}
	return p
}

// Port returns the number of a named port, or 0. A nil pod has none.
func (p *Pod) Port(name string, protocol Protocol) uint16 {
	if p != nil {
		for _, handle := range p.ports {
			if port := handle.Value(); port.name == name && port.protocol == protocol {
				return port.number
			}
		}
	}
	return 0
}

func (p *Pod) equal(other *Pod) bool {
	if p == nil || other == nil {
		return p == other
	}
	return p.Unknown == other.Unknown && slices.Equal(p.Labels, other.Labels) && slices.Equal(p.Addresses, other.Addresses) && slices.Equal(p.ports, other.ports)
}

// A Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a policy can name.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// ParseProtocol takes the API's name for a protocol. The default is TCP.
func ParseProtocol(name v1.Protocol) (_ Protocol, known bool) {
	switch cmp.Or(name, v1.ProtocolTCP) {
	case v1.ProtocolTCP:
		return TCP, true
	case v1.ProtocolUDP:
		return UDP, true
	case v1.ProtocolSCTP:
		return SCTP, true
	}
	return 0, false
}
