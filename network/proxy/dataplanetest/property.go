package dataplanetest

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
	"keelson/network/proxy/service/servicetest"
)

// Property checks that seeded sequences of updates leave the kernel as one
// Replace on an empty kernel does.
func (s Suite) Property(t *testing.T) {
	requireNode(t)
	families := []ipfamily.Family{ipfamily.IPv4}
	if _, err := os.Stat("/proc/sys/net/ipv6"); err == nil {
		families = append(families, ipfamily.IPv6)
	}
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			cluster, model := servicetest.NewCluster(seed, families), service.NewModel(servicetest.NodeName)
			dataplane := s.Open(Settings())
			must(t, dataplane.Replace(t.Context(), nil))
			for step := 1; step <= 20; step++ {
				cluster.Mutate(model)
				change := model.Advance()
				must(t, dataplane.Update(t.Context(), change.Changed, change.Removed))
				if step%5 == 0 {
					s.checkList(t, model.All())
				}
			}
			must(t, dataplane.Check(t.Context()))
			if s.Dump == nil {
				return
			}
			updated := s.Dump(t)
			must(t, dataplane.Cleanup(t.Context()))
			must(t, s.Open(Settings()).Replace(t.Context(), model.All()))
			if diff := cmp.Diff(s.Dump(t), updated); diff != "" {
				t.Errorf("the kernel differs (-replaced +updated):\n%s", diff)
			}
		})
	}
}

// checkList checks that a new back end reads exactly these frontends from the kernel.
func (s Suite) checkList(t *testing.T, frontends []service.Frontend) {
	t.Helper()
	listings, err := s.Open(service.Settings{}).List(t.Context())
	must(t, err)
	names := map[service.Address]string{}
	var got, want []string
	for _, f := range frontends {
		var backends []netip.AddrPort
		for _, backend := range slices.Concat(f.Backends, f.InCluster) {
			backends = append(backends, backend.AddrPort())
		}
		slices.SortFunc(backends, netip.AddrPort.Compare)
		if f.Kind != service.HealthCheck {
			names[f.Address] = f.Service
			want = append(want, fmt.Sprintln(f.Address, slices.Compact(backends)))
		}
	}
	for _, l := range listings {
		got = append(got, fmt.Sprintln(l.Address, l.Backends))
		if l.Service != "" && l.Service != names[l.Address] {
			t.Errorf("%s is listed under %q, want %q", l.Address, l.Service, names[l.Address])
		}
	}
	slices.Sort(got)
	slices.Sort(want)
	if diff := cmp.Diff(strings.Join(want, ""), strings.Join(got, "")); diff != "" {
		t.Fatalf("List differs (-want +got):\n%s", diff)
	}
}
