package service

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"

	"keelson/internal/ipfamily"
)

// LabelProxyName marks a Service that another proxy implements.
const LabelProxyName = "service.kubernetes.io/service-proxy-name"

// A spec is what the model keeps of a Service.
type spec struct {
	uid types.UID
	// created, in seconds, and version order Services whose history is not known.
	created int64
	version uint64
	// selector is used only by `keelson why`.
	selector                                 string
	clusterIPs, externalIPs, loadBalancerIPs []netip.Addr
	sourceRanges                             []netip.Prefix
	ports                                    []port
	affinity                                 time.Duration
	healthCheckPort                          uint16
	internalLocal, externalLocal             bool
	labelledHeadless                         bool
	problems                                 []error
}

// A port is a port of a Service or, without nodePort, of a slice.
type port struct {
	name             string
	protocol         Protocol
	number, nodePort uint16
}

// A slice is what the model keeps of an EndpointSlice.
type slice struct {
	name      string
	family    ipfamily.Family
	ports     []port
	endpoints []endpoint
}

type endpoint struct {
	ip                          netip.Addr
	zones                       []string // hints
	ready, serving, terminating bool
	local, hasNodeName          bool // nodeName is this node; nodeName is set
	hasNodeHints, forThisNode   bool
}

// parseService returns nil for a Service that this proxy does not serve.
func parseService(svc *v1.Service) *spec {
	if _, foreign := svc.Labels[LabelProxyName]; foreign || svc.Spec.Type == v1.ServiceTypeExternalName ||
		svc.Spec.ClusterIP == "" || svc.Spec.ClusterIP == v1.ClusterIPNone {
		return nil
	}
	version, _ := strconv.ParseUint(svc.ResourceVersion, 10, 64) // if it is no number, the name decides
	s := &spec{
		uid: svc.UID, created: svc.CreationTimestamp.Unix(), version: version,
		selector:      labels.Set(svc.Spec.Selector).String(),
		internalLocal: ptr.Deref(svc.Spec.InternalTrafficPolicy, "") == v1.ServiceInternalTrafficPolicyLocal,
		externalLocal: svc.Spec.ExternalTrafficPolicy == v1.ServiceExternalTrafficPolicyLocal,
		affinity:      affinityOf(&svc.Spec),
	}
	_, s.labelledHeadless = svc.Labels[v1.IsHeadlessService]
	clusterIPs := svc.Spec.ClusterIPs
	if len(clusterIPs) == 0 {
		clusterIPs = []string{svc.Spec.ClusterIP}
	}
	s.clusterIPs = s.parseIPs("cluster IP", clusterIPs...)
	s.externalIPs = s.parseIPs("external IP", svc.Spec.ExternalIPs...)
	if svc.Spec.Type == v1.ServiceTypeLoadBalancer {
		s.parseLoadBalancer(svc)
	}
	for _, p := range svc.Spec.Ports {
		protocol, known := protocols[p.Protocol]
		if !known || !isPort(p.Port) || p.NodePort != 0 && !isPort(p.NodePort) {
			s.problems = append(s.problems, fmt.Errorf("port %d/%q with node port %d is not valid", p.Port, p.Protocol, p.NodePort))
			continue
		}
		s.ports = append(s.ports, port{name: p.Name, protocol: protocol, number: uint16(p.Port), nodePort: uint16(p.NodePort)})
	}
	return s
}

func (s *spec) parseLoadBalancer(svc *v1.Service) {
	if s.externalLocal && isPort(svc.Spec.HealthCheckNodePort) {
		s.healthCheckPort = uint16(svc.Spec.HealthCheckNodePort)
	}
	for _, text := range svc.Spec.LoadBalancerSourceRanges {
		_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
		var prefix netip.Prefix
		if err == nil {
			prefix, err = netip.ParsePrefix(network.String())
		}
		if err != nil {
			// Serving without the range could let in clients that it keeps out.
			s.problems = append(s.problems, fmt.Errorf("source range %q is not a CIDR, so the load balancer's addresses are not served", text))
			return
		}
		s.sourceRanges = append(s.sourceRanges, prefix)
	}
	for _, ingress := range svc.Status.LoadBalancer.Ingress {
		// In Proxy mode, traffic must go out to the load balancer itself.
		if ingress.IP != "" && ptr.Deref(ingress.IPMode, v1.LoadBalancerIPModeVIP) == v1.LoadBalancerIPModeVIP {
			s.loadBalancerIPs = append(s.loadBalancerIPs, s.parseIPs("load balancer IP", ingress.IP)...)
		}
	}
}

func (s *spec) parseIPs(what string, texts ...string) []netip.Addr {
	var ips []netip.Addr
	for _, text := range texts {
		if ip, ok := parseIP(text); ok {
			ips = append(ips, ip)
		} else {
			s.problems = append(s.problems, fmt.Errorf("%s %q is not a usable address", what, text))
		}
	}
	return ips
}

func affinityOf(s *v1.ServiceSpec) time.Duration {
	if s.SessionAffinity != v1.ServiceAffinityClientIP {
		return 0
	}
	seconds := v1.DefaultClientIPServiceAffinitySeconds
	if config := s.SessionAffinityConfig; config != nil && config.ClientIP != nil {
		seconds = ptr.Deref(config.ClientIP.TimeoutSeconds, seconds)
	}
	return time.Duration(max(seconds, 1)) * time.Second
}

// parseSlice leaves out what cannot be a backend: host names, and ports without a number.
func parseSlice(object *discoveryv1.EndpointSlice, nodeName string) slice {
	s := slice{name: object.Name}
	switch object.AddressType {
	case discoveryv1.AddressTypeIPv4:
		s.family = ipfamily.IPv4
	case discoveryv1.AddressTypeIPv6:
		s.family = ipfamily.IPv6
	default:
		return s
	}
	for _, p := range object.Ports {
		if protocol, known := protocols[ptr.Deref(p.Protocol, "")]; known && isPort(ptr.Deref(p.Port, 0)) {
			s.ports = append(s.ports, port{name: ptr.Deref(p.Name, ""), protocol: protocol, number: uint16(*p.Port)})
		}
	}
	s.endpoints = make([]endpoint, 0, len(object.Endpoints))
	for _, e := range object.Endpoints {
		if len(e.Addresses) == 0 {
			continue
		}
		// The API gives no meaning to addresses after the first.
		if ip, ok := parseIP(e.Addresses[0]); ok && ipfamily.Of(ip) == s.family {
			s.endpoints = append(s.endpoints, parseEndpoint(ip, e, nodeName))
		}
	}
	return s
}

func parseEndpoint(ip netip.Addr, e discoveryv1.Endpoint, nodeName string) endpoint {
	node := ptr.Deref(e.NodeName, "")
	parsed := endpoint{
		ip:          ip,
		ready:       ptr.Deref(e.Conditions.Ready, true),
		serving:     ptr.Deref(e.Conditions.Serving, true),
		terminating: ptr.Deref(e.Conditions.Terminating, false),
		local:       node == nodeName,
		hasNodeName: node != "",
	}
	if e.Hints != nil {
		for _, zone := range e.Hints.ForZones {
			parsed.zones = append(parsed.zones, zone.Name)
		}
		parsed.hasNodeHints = len(e.Hints.ForNodes) > 0
		parsed.forThisNode = slices.Contains(e.Hints.ForNodes, discoveryv1.ForNode{Name: nodeName})
	}
	return parsed
}

// parseIP reads an address as the API server does, which allows leading zeros.
func parseIP(text string) (netip.Addr, bool) {
	ip, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	ip = ip.Unmap()
	return ip, ok && !ip.IsUnspecified()
}

var protocols = map[v1.Protocol]Protocol{"": TCP, v1.ProtocolTCP: TCP, v1.ProtocolUDP: UDP, v1.ProtocolSCTP: SCTP}

func isPort(number int32) bool { return number > 0 && number <= 65535 }
