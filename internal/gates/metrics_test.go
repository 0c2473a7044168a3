package gates

import (
	"fmt"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"keelson/internal/version"
)

func TestTheSeriesFollowTheRelease(t *testing.T) {
	s, registry := Set{Current: version.NewCurrent(version.Oldest)}, prometheus.NewRegistry()
	registry.MustRegister(s.Collector())
	for release, want := range map[version.Release]string{34: "", 36: "ALPHA 0", 37: "BETA 1"} {
		s.Current.Set(release)
		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		var got string
		for _, m := range families[0].Metric {
			if m.Label[0].GetValue() == "PodsAPI" {
				got = fmt.Sprint(m.Label[1].GetValue(), " ", m.Gauge.GetValue())
			}
		}
		if got != want {
			t.Errorf("on %s: got %q, want %q", release, got, want)
		}
	}
}
