// Package servicetest owns a seeded source of Services and slices for property tests.
package servicetest

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// NodeName is the node that a model under test must be made for.
const NodeName = "here"

const (
	namespace = "test"
	services  = 6
)

// A Cluster changes at random. It draws on few names and addresses, so that
// Services often share endpoints and claim each other's addresses.
type Cluster struct {
	random   *rand.Rand
	families []ipfamily.Family
	node     service.Node
	services map[string]*v1.Service
	slices   map[string]*discoveryv1.EndpointSlice
}

// NewCluster returns an empty cluster.
func NewCluster(seed uint64, families []ipfamily.Family) *Cluster {
	return &Cluster{
		random: rand.New(rand.NewPCG(seed, 0)), families: families,
		services: map[string]*v1.Service{}, slices: map[string]*discoveryv1.EndpointSlice{},
	}
}

// Mutate makes a few random changes, and applies each to the model.
func (c *Cluster) Mutate(model *service.Model) {
	for range 1 + c.random.IntN(8) {
		number := c.random.IntN(services)
		serviceName, sliceName := fmt.Sprint("s", number), fmt.Sprint("slice", c.random.IntN(3*services))
		switch draw := c.random.IntN(20); {
		case draw < 6:
			c.services[serviceName] = c.service(serviceName, number)
			model.SetService(c.services[serviceName])
		case draw < 7:
			delete(c.services, serviceName)
			model.RemoveService(namespace, serviceName)
		case draw < 17:
			c.slices[sliceName] = c.slice(sliceName, serviceName)
			model.SetSlice(c.slices[sliceName])
		case draw < 19:
			delete(c.slices, sliceName)
			model.RemoveSlice(namespace, sliceName)
		default:
			c.node = service.Node{Zone: pick(c, "east", "west"), IPs: []netip.Addr{netip.MustParseAddr(pick(c, "10.100.0.1", "10.101.0.1"))}}
			model.SetNode(c.node)
		}
	}
}

// Model returns a new model that has been told only the cluster's present state,
// and what a kernel with these frontends would list: all that a restart has.
func (c *Cluster) Model(installed []service.Frontend) *service.Model {
	model := service.NewModel(NodeName)
	model.SetNode(c.node)
	for _, slice := range c.slices {
		model.SetSlice(slice)
	}
	for _, svc := range c.services {
		model.SetService(svc)
	}
	var kernel []service.Listing
	for _, f := range installed {
		l := service.Listing{Address: f.Address, Service: f.Service}
		for _, backend := range slices.Concat(f.Backends, f.InCluster) {
			l.Backends = append(l.Backends, backend.AddrPort())
		}
		if f.Kind != service.HealthCheck {
			kernel = append(kernel, l)
		}
	}
	model.RestoreHolders(kernel)
	model.Advance()
	return model
}

func pick[T any](c *Cluster, from ...T) T { return from[c.random.IntN(len(from))] }

func (c *Cluster) oneIn(n int) bool { return c.random.IntN(n) == 0 }

func address(family ipfamily.Family, subnet, host int) string {
	// Steps of eight make addresses share branches in any tree keyed on their bits.
	if family == ipfamily.IPv4 {
		return fmt.Sprintf("10.%d.0.%d", subnet, 1+8*host)
	}
	return fmt.Sprintf("fd%02x::%x", subnet, 1+8*host)
}

func (c *Cluster) service(name string, number int) *v1.Service {
	svc := &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	spec := &svc.Spec
	spec.Type = pick(c, v1.ServiceTypeClusterIP, v1.ServiceTypeNodePort, v1.ServiceTypeLoadBalancer)
	for _, family := range c.families {
		spec.ClusterIPs = append(spec.ClusterIPs, address(family, 200, number))
		if c.oneIn(3) {
			spec.ExternalIPs = append(spec.ExternalIPs, address(family, 200, c.random.IntN(2*services)))
		}
		svc.Status.LoadBalancer.Ingress = append(svc.Status.LoadBalancer.Ingress, v1.LoadBalancerIngress{IP: address(family, 201, c.random.IntN(3))})
	}
	spec.ClusterIP = spec.ClusterIPs[0]
	for _, protocol := range pick(c, []v1.Protocol{"TCP"}, []v1.Protocol{"UDP"}, []v1.Protocol{"TCP", "UDP"}) {
		port := v1.ServicePort{Name: portName(protocol), Protocol: protocol, Port: pick[int32](c, 53, 80)}
		if spec.Type != v1.ServiceTypeClusterIP {
			port.NodePort = c.nodePort()
		}
		spec.Ports = append(spec.Ports, port)
	}
	if c.oneIn(3) {
		spec.ExternalTrafficPolicy, spec.HealthCheckNodePort = v1.ServiceExternalTrafficPolicyLocal, c.nodePort()
	}
	if c.oneIn(4) {
		spec.InternalTrafficPolicy = new(v1.ServiceInternalTrafficPolicyLocal)
	}
	if c.oneIn(4) {
		spec.SessionAffinity = v1.ServiceAffinityClientIP
		spec.SessionAffinityConfig = &v1.SessionAffinityConfig{ClientIP: &v1.ClientIPConfig{TimeoutSeconds: new(pick[int32](c, 60, 10800))}}
	}
	if c.oneIn(2) {
		spec.LoadBalancerSourceRanges = []string{pick(c, "10.100.0.0/16", "10.100.0.0/24", "0.0.0.0/0"), pick(c, "10.102.0.2/32", "fd64::/64")}
	}
	return svc
}

func (c *Cluster) nodePort() int32 { return 30000 + 40*c.random.Int32N(10) + c.random.Int32N(2) }

func portName(protocol v1.Protocol) string {
	if protocol == v1.ProtocolUDP {
		return "dns"
	}
	return "web"
}

func (c *Cluster) slice(name, owner string) *discoveryv1.EndpointSlice {
	family := pick(c, c.families...)
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: owner}},
		AddressType: discoveryv1.AddressType(family.String()),
	}
	for _, protocol := range []v1.Protocol{v1.ProtocolTCP, v1.ProtocolUDP} {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: new(portName(protocol)), Protocol: &protocol, Port: new(pick[int32](c, 8080, 8081))})
	}
	hinted := c.oneIn(3)
	for range c.random.IntN(5) {
		serving, terminating := !c.oneIn(5), c.oneIn(5)
		endpoint := discoveryv1.Endpoint{
			Addresses:  []string{address(family, 1, c.random.IntN(8))},
			Conditions: discoveryv1.EndpointConditions{Ready: new(serving && !terminating), Serving: &serving, Terminating: &terminating},
			NodeName:   pick(c, new(NodeName), new("there"), new("there"), nil),
		}
		if hinted {
			endpoint.Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: pick(c, "east", "west")}}}
		}
		slice.Endpoints = append(slice.Endpoints, endpoint)
	}
	return slice
}
