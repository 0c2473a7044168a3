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

// Released returns the frontends whose rules, as the first release wrote them, are in the back ends' testdata.
func Released(n *Network) []service.Frontend {
	l := lane{n, ipfamily.IPv4, service.TCP}
	sticky := l.frontend(service.ClusterIP, l.vip(5), n.A, n.B, n.Remote)
	sticky.Affinity = time.Hour
	all := append([]service.Frontend{sticky, l.frontend(service.ClusterIP, l.vip(6), n.A, n.Remote)}, l.externals(1, nil, n.A, n.Remote)...)
	all = append(all, l.externals(3, func(f *service.Frontend) { f.LocalPolicy, f.InCluster = true, l.backends(n.A, n.Remote) }, n.A)...)
	return append(all, l.frontend(service.ClusterIP, l.vip(7)), l.frontend(service.HealthCheck, l.nodePort(9)))
}

// Upgrade checks that the rules which restore brings back, those of Released, are
// replaced with no failed request, no client moved and nothing left over.
func (s Suite) Upgrade(t *testing.T, restore func()) {
	n := NewNetwork(t)
	all, settings := Released(n), Settings()
	settings.LocalhostNodePorts = s.LocalhostNodePorts
	restore()
	s.lists(t, all)
	chosen := map[*Host]string{}
	for _, client := range []*Host{n.Client, n.A, n.B, n.Node, n.Outside, n.Stranger} {
		reply, err := client.Ask(all[0].Address, Patience)
		must(t, err)
		chosen[client] = reply.Server
	}
	dataplane := s.Open(settings)
	n.Outside.Steadily(t, addressesOf(all[:len(all)-2]), func() { must(t, dataplane.Replace(t.Context(), all)) })
	for client, server := range chosen {
		if reply, err := client.Ask(all[0].Address, Patience); err != nil || reply.Server != server {
			t.Errorf("%s was served by %s, and now got %v, %v", client.Name, server, reply, err)
		}
	}
	// Writing the rules without affinity empties its lists, which a dump may show.
	all[0].Affinity = 0
	must(t, dataplane.Update(t.Context(), all[:1], nil))
	// Sorted, since Cleanup leaves the kubelet's jump, which then stands elsewhere among the hooks.
	dump := func() []string { return slices.Sorted(strings.Lines(s.Dump(t))) }
	upgraded := dump()
	must(t, dataplane.Cleanup(t.Context()))
	must(t, dataplane.Replace(t.Context(), all))
	if diff := cmp.Diff(dump(), upgraded); diff != "" {
		t.Errorf("the kernel differs (-installed +upgraded):\n%s", diff)
	}
}
