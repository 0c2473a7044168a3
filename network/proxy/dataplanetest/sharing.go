package dataplanetest

import (
	"net/netip"
	"slices"
	"testing"

	"keelson/network/proxy/service"
)

// manyEndpoints has one Service port with several addresses, and lists that are long enough for a back end to share.
func (s *scenario) manyEndpoints(t *testing.T) {
	const first, count = 100, 12
	var hosts []*Host
	for number := range byte(count) {
		h := &Host{Name: "replica", subnet: RemoteSubnet, number: first + number, namespace: s.Remote.namespace, network: s.Network}
		h.Do(func() { s.configure(t, "eth0", h.subnet, h.number) })
		for _, family := range s.Families {
			h.serve(t, family)
		}
		hosts = append(hosts, h)
	}
	with := func(local *Host) func(trafficKind) []service.Frontend {
		return func(k trafficKind) []service.Frontend {
			backends := append(slices.Clone(hosts), local)
			all := slices.Concat(k.externals(1, nil, backends...), k.externals(3, nil, backends...), []service.Frontend{k.frontend(service.ClusterIP, k.vip(5), backends...)})
			for i := range all {
				all[i].Service = "test/large"
			}
			return all
		}
	}
	s.start(t, with(s.A))
	s.update(t, with(s.B))
	s.checkList(t, s.buildAll(with(s.B)))
	s.each(t, func(t *testing.T, k trafficKind) {
		for _, f := range with(s.B)(k) {
			// The replicas answer under one name. Missing B in 600 tries has odds of 1 in 10^20.
			seen := map[string]bool{}
			for try := 0; len(seen) < 2 && try < 600; try++ {
				reply, err := k.Client.Request(f.Address, Timeout)
				must(t, err)
				if seen[reply.Server] = true; (reply.Source == k.Client.IP(k.family)) != (f.Kind == service.ClusterIP) {
					t.Fatalf("through %s %s, %s saw %s", f.Kind, f.Address, reply.Server, reply.Source)
				}
			}
			if !seen["replica"] || !seen[k.B.Name] {
				t.Errorf("%s reached %v, want the replicas and b", f.Address, seen)
			}
		}
	})
}

// sharedRanges gives two load balancers of one Service port a range in common, and one each.
func (s *scenario) sharedRanges(t *testing.T) {
	s.start(t, func(k trafficKind) (all []service.Frontend) {
		only := func(ip netip.Addr) netip.Prefix { return netip.PrefixFrom(ip, ip.BitLen()) }
		for i, h := range []*Host{k.Outside, k.Outside2} {
			f := k.frontend(service.LoadBalancer, k.vip(byte(1+i)), k.A)
			f.Service, f.SourceRanges = "test/guarded", []netip.Prefix{only(k.Remote.IP(k.family)), only(h.IP(k.family)), only(f.IP)}
			all = append(all, f)
		}
		return all
	})
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Remote.Reaches(t, k.vip(1), k.A)
		k.Remote.Reaches(t, k.vip(2), k.A)
		k.Outside.Reaches(t, k.vip(1), k.A)
		k.Outside2.Reaches(t, k.vip(2), k.A)
		k.Outside.IsIgnored(t, k.vip(2))
	})
}
