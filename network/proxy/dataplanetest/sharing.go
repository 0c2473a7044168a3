package dataplanetest

import (
	"net/netip"
	"slices"
	"testing"

	"keelson/network/proxy/service"
)

// manyEndpoints has one Service port with several addresses, and lists that are long enough for a back end to share.
func (r *trial) manyEndpoints(t *testing.T) {
	const first, count = 100, 12
	var hosts []*Host
	for number := range byte(count) {
		h := &Host{Name: "replica", subnet: RemoteSubnet, number: first + number, namespace: r.Remote.namespace, network: r.Network}
		h.Do(func() { r.configure(t, "eth0", h.subnet, h.number) })
		for _, family := range r.Families {
			h.serve(t, family)
		}
		hosts = append(hosts, h)
	}
	with := func(local *Host) func(lane) []service.Frontend {
		return func(l lane) []service.Frontend {
			backends := append(slices.Clone(hosts), local)
			all := slices.Concat(l.externals(1, nil, backends...), l.externals(3, nil, backends...), []service.Frontend{l.frontend(service.ClusterIP, l.vip(5), backends...)})
			for i := range all {
				all[i].Service = "test/large"
			}
			return all
		}
	}
	r.start(t, with(r.A))
	r.update(t, with(r.B))
	r.lists(t, r.gather(with(r.B)))
	r.each(t, func(t *testing.T, l lane) {
		for _, f := range with(r.B)(l) {
			// The replicas answer under one name. Missing B in 600 tries has odds of 1 in 10^20.
			seen := map[string]bool{}
			for try := 0; len(seen) < 2 && try < 600; try++ {
				reply, err := l.Client.Ask(f.Address, Patience)
				must(t, err)
				if seen[reply.Server] = true; (reply.Source == l.Client.IP(l.family)) != (f.Kind == service.ClusterIP) {
					t.Fatalf("through %s %s, %s saw %s", f.Kind, f.Address, reply.Server, reply.Source)
				}
			}
			if !seen["replica"] || !seen[l.B.Name] {
				t.Errorf("%s reached %v, want the replicas and b", f.Address, seen)
			}
		}
	})
}

// sharedRanges gives two load balancers of one Service port a range in common, and one each.
func (r *trial) sharedRanges(t *testing.T) {
	r.start(t, func(l lane) (all []service.Frontend) {
		only := func(ip netip.Addr) netip.Prefix { return netip.PrefixFrom(ip, ip.BitLen()) }
		for i, h := range []*Host{l.Outside, l.Stranger} {
			f := l.frontend(service.LoadBalancer, l.vip(byte(1+i)), l.A)
			f.Service, f.SourceRanges = "test/guarded", []netip.Prefix{only(l.Remote.IP(l.family)), only(h.IP(l.family)), only(f.IP)}
			all = append(all, f)
		}
		return all
	})
	r.each(t, func(t *testing.T, l lane) {
		l.Remote.Reaches(t, l.vip(1), l.A)
		l.Remote.Reaches(t, l.vip(2), l.A)
		l.Outside.Reaches(t, l.vip(1), l.A)
		l.Stranger.Reaches(t, l.vip(2), l.A)
		l.Outside.IsIgnored(t, l.vip(2))
	})
}
