package dataplanetest

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

// firstReleaseFrontends returns the frontends whose rules, as the first release wrote them, are in the back ends' testdata.
func firstReleaseFrontends(n *Network) []service.Frontend {
	k := trafficKind{n, ipfamily.IPv4, service.TCP}
	sticky := k.frontend(service.ClusterIP, k.vip(5), n.A, n.B, n.Remote)
	sticky.Affinity = time.Hour
	all := append([]service.Frontend{sticky, k.frontend(service.ClusterIP, k.vip(6), n.A, n.Remote)}, k.externals(1, nil, n.A, n.Remote)...)
	all = append(all, k.externals(3, func(f *service.Frontend) { f.LocalPolicy, f.InCluster = true, k.backends(n.A, n.Remote) }, n.A)...)
	return append(all, k.frontend(service.ClusterIP, k.vip(7)), k.frontend(service.HealthCheck, k.nodePort(9)))
}

// Upgrade calls restore to load the first release's rules, and checks that Replace takes them
// over with no failed request, no client moved to another backend and nothing left over.
func (s Suite) Upgrade(t *testing.T, restore func()) {
	n := NewNetwork(t)
	all, settings := firstReleaseFrontends(n), Settings()
	settings.LocalhostNodePorts = s.LocalhostNodePorts
	restore()
	s.checkList(t, all)
	chosen := map[*Host]string{}
	for _, client := range []*Host{n.Client, n.A, n.B, n.Node, n.Outside, n.Outside2} {
		reply, err := client.Request(all[0].Address, Timeout)
		must(t, err)
		chosen[client] = reply.Server
	}
	dataplane := s.Open(settings)
	n.Outside.ReachesDuring(t, addressesOf(all[:len(all)-2]), func() { must(t, dataplane.Replace(t.Context(), all)) })
	for client, server := range chosen {
		if reply, err := client.Request(all[0].Address, Timeout); err != nil || reply.Server != server {
			t.Errorf("%s was served by %s, and now got %v, %v", client.Name, server, reply, err)
		}
	}
	// Writing the rules without affinity empties its lists, which a dump may show.
	all[0].Affinity = 0
	must(t, dataplane.Update(t.Context(), all[:1], nil))
	// Sorted, because Cleanup leaves the kubelet's jump, whose position among the other jumps then differs.
	dump := func() []string { return slices.Sorted(strings.Lines(s.Dump(t))) }
	upgraded := dump()
	must(t, dataplane.Cleanup(t.Context()))
	must(t, dataplane.Replace(t.Context(), all))
	if diff := cmp.Diff(dump(), upgraded); diff != "" {
		t.Errorf("the kernel differs (-installed +upgraded):\n%s", diff)
	}
}
