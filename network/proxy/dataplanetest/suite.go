package dataplanetest

import (
	"fmt"
	"slices"
	"testing"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// A Suite is one back end under test. Its methods are for tests for which
// InNode returned true, one method to a test.
type Suite struct {
	// Open prepares the back end.
	Open func(service.Settings) service.Dataplane
	// Flush removes rules as a firewall's reload does.
	Flush func(t *testing.T)
	// Dump returns the back end's state in the kernel, in a form that does not
	// depend on the order in which it was written. Without it, only List is compared.
	Dump func(t *testing.T) string
	// LocalhostNodePorts says that the back end honours the setting of that name.
	LocalhostNodePorts bool
	// DropsInvalid says that kube-proxy, in the same mode, drops forwarded packets that conntrack calls invalid.
	DropsInvalid bool
}

// A trafficKind is one IP family and one protocol.
type trafficKind struct {
	*Network
	family   ipfamily.Family
	protocol service.Protocol
}

func (k trafficKind) vip(number byte) service.Address {
	return service.Address{IP: IP(k.family, ServiceSubnet, number), Port: 80, Protocol: k.protocol}
}

func (k trafficKind) nodePort(number uint16) service.Address {
	return service.Address{IP: k.family.Any(), Port: 30000 + number, Protocol: k.protocol}
}

func (k trafficKind) backends(hosts ...*Host) []service.Backend {
	var backends []service.Backend
	for _, h := range hosts {
		backends = append(backends, h.Backend(k.family))
	}
	slices.SortFunc(backends, func(a, b service.Backend) int { return a.IP.Compare(b.IP) })
	return backends
}

// frontend returns the one frontend of a Service of its own.
func (k trafficKind) frontend(kind service.Kind, address service.Address, hosts ...*Host) service.Frontend {
	f := service.Frontend{
		Address: address, Kind: kind, Backends: k.backends(hosts...),
		Service: fmt.Sprintf("test/s%d-%d", address.IP.As16()[15], address.Port),
	}
	if k.protocol == service.UDP {
		f.Serving = f.Backends
	}
	return f
}

// A scenario is the back end and the network of one subtest of Behaviour.
type scenario struct {
	Suite
	*Network
	settings  service.Settings
	dataplane service.Dataplane
}

func (s *scenario) trafficKinds() []trafficKind {
	var trafficKinds []trafficKind
	for _, family := range s.Families {
		for _, protocol := range s.Protocols {
			trafficKinds = append(trafficKinds, trafficKind{s.Network, family, protocol})
		}
	}
	return trafficKinds
}

func (s *scenario) buildAll(build func(trafficKind) []service.Frontend) []service.Frontend {
	var all []service.Frontend
	for _, k := range s.trafficKinds() {
		all = append(all, build(k)...)
	}
	slices.SortFunc(all, func(a, b service.Frontend) int { return a.Compare(b.Address) })
	return all
}

// start makes a new back end, as a restart does, and gives it the frontends of every kind of traffic.
func (s *scenario) start(t *testing.T, build func(trafficKind) []service.Frontend) {
	t.Helper()
	s.dataplane = s.Open(s.settings)
	must(t, s.dataplane.Replace(t.Context(), s.buildAll(build)))
}

func (s *scenario) update(t *testing.T, build func(trafficKind) []service.Frontend) {
	t.Helper()
	must(t, s.dataplane.Update(t.Context(), s.buildAll(build), nil))
}

func (s *scenario) each(t *testing.T, check func(*testing.T, trafficKind)) {
	for _, k := range s.trafficKinds() {
		t.Run(fmt.Sprint(k.family, "-", k.protocol), func(t *testing.T) { check(t, k) })
	}
}

// Behaviour checks, with packets, all that service.Frontend and service.Dataplane promise.
func (s Suite) Behaviour(t *testing.T) {
	network := NewNetwork(t)
	for _, c := range []struct {
		name string
		run  func(*scenario, *testing.T)
	}{
		{"a cluster IP spreads connections", (*scenario).clusterIP},
		{"a pod reaches itself", (*scenario).hairpin},
		{"external addresses masquerade", (*scenario).external},
		{"many addresses share many endpoints", (*scenario).manyEndpoints},
		{"a Local policy keeps the source", (*scenario).localPolicy},
		{"no endpoints means a refusal", (*scenario).noEndpoints},
		{"source ranges keep other clients out", (*scenario).sourceRanges},
		{"load balancers share source ranges", (*scenario).sharedRanges},
		{"affinity holds until it expires", (*scenario).affinity},
		{"masquerade follows the settings", (*scenario).masquerade},
		{"NodePorts are only on the chosen addresses", (*scenario).nodePortAddresses},
		{"invalid packets are dropped only as by kube-proxy", (*scenario).invalidPackets},
		{"connections outlive changes and restarts", (*scenario).established},
		{"no request fails during changes and restarts", (*scenario).steadyTraffic},
		{"a UDP flow follows its endpoints", (*scenario).udpFlows},
		{"flushed rules are noticed", (*scenario).flushed},
		{"removal and cleanup end the service", (*scenario).removal},
	} {
		t.Run(c.name, func(t *testing.T) { c.run(&scenario{Suite: s, Network: network, settings: Settings()}, t) })
	}
}
