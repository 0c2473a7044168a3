package services

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

func TestEachJumpExistsOnceBesideNativeRules(t *testing.T) {
	f, node := begin(t), modeNodes()[0]
	backends := f.startBackends(node)
	s := f.expose(backends...)
	f.awaitServed(s, node, backends...)
	for _, table := range []string{"ip filter", "ip nat"} {
		f.on(node, "nft", "add chain "+table+" other; add rule "+table+" other ct state established accept")
		f.Cleanup(func() { f.on(node, "nft", "flush chain "+table+" other; delete chain "+table+" other") })
	}
	for range 2 {
		f.on(node, "nft", "flush chain ip nat KUBE-SERVICES")
		f.awaitServed(s, node, backends...)
	}
	rules := f.on(node, "nft", "list ruleset ip")
	for jump, want := range map[string]int{"KUBE-FORWARD": 1, "KUBE-POSTROUTING": 1, "KUBE-SERVICES": 4, "KUBE-EXTERNAL-SERVICES": 2} {
		got := strings.Count(rules, "jump "+jump)
		f.Must(labtest.Want(got == want, "%d rules lead to %s, want %d", got, jump, want))
	}
	listed := f.on(node, keelson, "services")
	f.Must(labtest.Want(strings.Contains(listed, backends[0].Status.PodIP), "keelson services lists:\n%s", listed))
}

func TestTakeoverBehindAClosedFirewallFailsNoRequest(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		f.restoreAfterFailure(node, mode)
		f.Must(node.Stop(f.Ctx))
		f.on(node, keelson, "cleanup")
		f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, NoProxy: true, ProxyConfig: "mode: iptables"}))
		f.Must(node.StartDaemon(f.Ctx, "kube-proxy", "kube-proxy", "--config", lab.ProxyConfigFile, "--hostname-override", node.Name))
		backends := f.startBackends(node)
		s := f.expose(backends...)
		f.on(node, "iptables", "-P", "FORWARD", "DROP")
		open := func() { f.on(node, "iptables", "-P", "FORWARD", "ACCEPT") }
		f.Cleanup(open)
		f.awaitServed(s, node, backends...)
		outside := load{f, &labtest.Load{}}
		ctx, stop := context.WithCancel(f.Ctx)
		defer stop()
		for _, kind := range []traffic.Kind{traffic.Fresh, traffic.Held} {
			outside.Outside.Start(ctx, cluster.Hub.Dial, kind, s.outside(node))
		}
		outside.assertUnbroken("under kube-proxy")

		f.Must(node.Stop(f.Ctx))
		f.Must(node.Start(f.Ctx, agentIn(mode)))
		f.eventually("kube-proxy's chains to go", func() error {
			return labtest.Want(!strings.Contains(f.on(node, "iptables-save"), ":KUBE-PROXY-"), "some are left")
		})
		outside.assertUnbroken("after the takeover")
		open()
		f.awaitMode(node, mode)
	})
}

// A shape is some Services that are alike.
type shape struct {
	services, ports, local, remote                   int
	externalIPs, balancers, ranges                   int
	nodePort, affinity, internalLocal, externalLocal bool
}

// createShape makes Services whose local endpoints are on a node. Each takes its addresses from next.
func (f *fixture) createShape(s shape, node *lab.Node, next func() string) {
	policy := map[bool]string{true: "Local", false: "Cluster"}
	services, slices := f.Client.CoreV1().Services(namespace), f.Client.DiscoveryV1().EndpointSlices(namespace)
	for range s.services {
		spec := v1.ServiceSpec{InternalTrafficPolicy: new(v1.ServiceInternalTrafficPolicy(policy[s.internalLocal]))}
		slice := &discoveryv1.EndpointSlice{AddressType: discoveryv1.AddressTypeIPv4}
		if s.balancers > 0 {
			spec.Type, spec.AllocateLoadBalancerNodePorts = v1.ServiceTypeLoadBalancer, &s.nodePort
			spec.LoadBalancerSourceRanges = []string{"172.30.0.0/24"} // the nodes
		} else if s.nodePort {
			spec.Type = v1.ServiceTypeNodePort
		}
		if s.externalLocal {
			spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal
		}
		if s.affinity {
			spec.SessionAffinity = v1.ServiceAffinityClientIP
		}
		for i := range int32(s.ports) {
			spec.Ports = append(spec.Ports, v1.ServicePort{Name: fmt.Sprint("p", i), Port: 80 + i})
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: new(fmt.Sprint("p", i)), Port: new(80 + i)})
		}
		for range s.externalIPs {
			spec.ExternalIPs = append(spec.ExternalIPs, next())
		}
		for len(spec.LoadBalancerSourceRanges) < s.ranges {
			spec.LoadBalancerSourceRanges = append(spec.LoadBalancerSourceRanges, next()+"/32")
		}
		for i := range s.local + s.remote {
			at := map[bool]string{true: node.Name, false: "elsewhere"}[i < s.local]
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{next()}, NodeName: &at})
		}
		made, err := services.Create(f.Ctx, &v1.Service{ObjectMeta: metav1.ObjectMeta{GenerateName: "shape-"}, Spec: spec}, metav1.CreateOptions{})
		f.Must(err)
		f.deleteAtEnd(services.Delete, made.Name)
		for range s.balancers {
			made.Status.LoadBalancer.Ingress = append(made.Status.LoadBalancer.Ingress, v1.LoadBalancerIngress{IP: next()})
		}
		_, err = services.UpdateStatus(f.Ctx, made, metav1.UpdateOptions{})
		f.Must(err)
		slice.ObjectMeta = metav1.ObjectMeta{Name: made.Name, Labels: map[string]string{discoveryv1.LabelServiceName: made.Name}}
		_, err = slices.Create(f.Ctx, slice, metav1.CreateOptions{})
		f.Must(err)
		f.deleteAtEnd(slices.Delete, made.Name)
	}
}

// The back end's own tests hold every shape to a formula that gives these counts.
func TestNoMoreNATRulesThanUnderKubeProxy(t *testing.T) {
	f, node := begin(t), modeNodes()[0]
	// Under the other node's name, kube-proxy finds the same endpoints local.
	f.Must(stockNode.StartDaemon(f.Ctx, "kube-proxy", "kube-proxy", "--config", lab.ProxyConfigFile, "--hostname-override", node.Name))
	f.Cleanup(func() {
		f.Must(stockNode.StopDaemon(f.Ctx, "kube-proxy", syscall.SIGTERM))
		f.on(stockNode, keelson, "proxy", "--cleanup")
	})
	count := func(node *lab.Node) int {
		rules := f.on(node, "iptables-save", "-t", "nat")
		return strings.Count(rules, "\n-A K") - strings.Count(rules, "-m nfacct")
	}
	backends := f.startBackends(node)
	// Once a new Service is served, so are all before it.
	settle := func() {
		s := f.expose(backends...)
		f.awaitServed(s, node, backends...)
		f.awaitServed(s, stockNode, backends...)
	}
	settle()
	stock, addresses := count(stockNode), 0
	next := func() string { addresses++; return fmt.Sprint("198.18.", addresses/250, ".", 1+addresses%250) }
	for s, rules := range map[shape]int{
		{services: 2, ports: 1, local: 1, remote: 49, externalIPs: 20}:                                             348,
		{services: 3, ports: 2, local: 1, affinity: true}:                                                          36,
		{services: 1, ports: 2, local: 2, remote: 3, balancers: 3, ranges: 4, externalLocal: true, affinity: true}: 82,
		{services: 1, ports: 1, remote: 2, externalIPs: 2, internalLocal: true, externalLocal: true}:               11,
		{services: 1, ports: 1, local: 1, remote: 2, internalLocal: true}:                                          5,
		{services: 1, ports: 1, local: 1, remote: 1, nodePort: true}:                                               11,
		{services: 1, ports: 1, externalIPs: 2}:                                                                    0,
	} {
		f.createShape(s, node, next)
		stock += rules
		f.eventually(fmt.Sprintf("kube-proxy's rules for %+v", s), func() error {
			got := count(stockNode)
			return labtest.Want(got == stock, "it has %d, want %d", got, stock)
		})
	}
	settle()
	got, stock := count(node), count(stockNode)
	f.Logf("Keelson has %d nat rules, and kube-proxy %d", got, stock)
	f.Must(labtest.Want(got <= stock, "Keelson has more"))
}
