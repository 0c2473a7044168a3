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

// A lane is one family and one protocol.
type lane struct {
	*Network
	family   ipfamily.Family
	protocol service.Protocol
}

func (l lane) vip(number byte) service.Address {
	return service.Address{IP: IP(l.family, ServiceSubnet, number), Port: 80, Protocol: l.protocol}
}

func (l lane) nodePort(number uint16) service.Address {
	return service.Address{IP: l.family.Any(), Port: 30000 + number, Protocol: l.protocol}
}

func (l lane) backends(hosts ...*Host) []service.Backend {
	var backends []service.Backend
	for _, h := range hosts {
		backends = append(backends, h.Backend(l.family))
	}
	slices.SortFunc(backends, func(a, b service.Backend) int { return a.IP.Compare(b.IP) })
	return backends
}

// frontend returns the one frontend of a Service of its own.
func (l lane) frontend(kind service.Kind, address service.Address, hosts ...*Host) service.Frontend {
	f := service.Frontend{
		Address: address, Kind: kind, Backends: l.backends(hosts...),
		Service: fmt.Sprintf("test/s%d-%d", address.IP.As16()[15], address.Port),
	}
	if l.protocol == service.UDP {
		f.Serving = f.Backends
	}
	return f
}

// A trial is one scenario's back end and network.
type trial struct {
	Suite
	*Network
	settings  service.Settings
	dataplane service.Dataplane
}

func (r *trial) lanes() []lane {
	var lanes []lane
	for _, family := range r.Families {
		for _, protocol := range r.Protocols {
			lanes = append(lanes, lane{r.Network, family, protocol})
		}
	}
	return lanes
}

func (r *trial) gather(build func(lane) []service.Frontend) []service.Frontend {
	var all []service.Frontend
	for _, l := range r.lanes() {
		all = append(all, build(l)...)
	}
	slices.SortFunc(all, func(a, b service.Frontend) int { return a.Compare(b.Address) })
	return all
}

// start makes a new back end, as a restart does, and gives it every lane's frontends.
func (r *trial) start(t *testing.T, build func(lane) []service.Frontend) {
	t.Helper()
	r.dataplane = r.Open(r.settings)
	must(t, r.dataplane.Replace(t.Context(), r.gather(build)))
}

func (r *trial) update(t *testing.T, build func(lane) []service.Frontend) {
	t.Helper()
	must(t, r.dataplane.Update(t.Context(), r.gather(build), nil))
}

func (r *trial) each(t *testing.T, check func(*testing.T, lane)) {
	for _, l := range r.lanes() {
		t.Run(fmt.Sprint(l.family, "-", l.protocol), func(t *testing.T) { check(t, l) })
	}
}

// Behaviour checks, with packets, all that service.Frontend and service.Dataplane promise.
func (s Suite) Behaviour(t *testing.T) {
	network := NewNetwork(t)
	for _, scenario := range []struct {
		name string
		run  func(*trial, *testing.T)
	}{
		{"a cluster IP spreads connections", (*trial).clusterIP},
		{"a pod reaches itself", (*trial).hairpin},
		{"external addresses masquerade", (*trial).external},
		{"many addresses share many endpoints", (*trial).manyEndpoints},
		{"a Local policy keeps the source", (*trial).localPolicy},
		{"no endpoints means a refusal", (*trial).noEndpoints},
		{"source ranges keep strangers out", (*trial).sourceRanges},
		{"load balancers share source ranges", (*trial).sharedRanges},
		{"affinity holds until it expires", (*trial).affinity},
		{"masquerade follows the settings", (*trial).masquerade},
		{"NodePorts are only on the chosen addresses", (*trial).nodePortAddresses},
		{"invalid packets are dropped only as by kube-proxy", (*trial).invalidPackets},
		{"connections outlive changes and restarts", (*trial).established},
		{"no request fails during changes and restarts", (*trial).steadyTraffic},
		{"a UDP flow follows its endpoints", (*trial).udpFlows},
		{"flushed rules are noticed", (*trial).flushed},
		{"removal and cleanup end the service", (*trial).removal},
	} {
		t.Run(scenario.name, func(t *testing.T) { scenario.run(&trial{Suite: s, Network: network, settings: Settings()}, t) })
	}
}
