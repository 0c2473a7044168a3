package ipvs

import (
	"net/netip"
	"reflect"
	"testing"
	"time"

	"keelson/network/proxy/service"
)

func TestServersDrainBeforeTheyGo(t *testing.T) {
	a, b := netip.MustParseAddrPort("10.0.0.1:80"), netip.MustParseAddrPort("10.0.0.2:80")
	onlyA, onlyB := []service.Backend{{IP: a.Addr(), Port: 80}}, []service.Backend{{IP: b.Addr(), Port: 80}}
	tcp, udp := service.Address{Protocol: service.TCP}, service.Address{Protocol: service.UDP}
	for name, c := range map[string]struct {
		frontend service.Frontend
		have     []realServer
		want     plan
	}{
		"nothing changes": {service.Frontend{Address: tcp, Backends: onlyA}, []realServer{{a, 1, 5}}, plan{serving: 1}},
		"one replaces another": {service.Frontend{Address: tcp, Backends: onlyB}, []realServer{{a, 1, 0}},
			plan{[]step{{newServer, b, 1}}, []step{{setServer, a, 0}}, 1, 1}},
		"connections keep it":  {service.Frontend{Address: tcp}, []realServer{{a, 0, 1}}, plan{draining: 1}},
		"it has drained":       {service.Frontend{Address: tcp}, []realServer{{a, 0, 0}}, plan{shrink: []step{{deleteServer, a, 0}}}},
		"it comes back":        {service.Frontend{Address: tcp, Backends: onlyA}, []realServer{{a, 0, 1}}, plan{grow: []step{{setServer, a, 1}}, serving: 1}},
		"UDP flows are cut":    {service.Frontend{Address: udp}, []realServer{{a, 1, 9}}, plan{shrink: []step{{deleteServer, a, 0}}}},
		"unless it is serving": {service.Frontend{Address: udp, Serving: onlyA}, []realServer{{a, 1, 9}}, plan{shrink: []step{{setServer, a, 0}}, draining: 1}},
		"affinity is not IPVS's": {service.Frontend{Address: tcp, Backends: onlyA, Affinity: time.Hour}, []realServer{{a, 1, 1}},
			plan{shrink: []step{{setServer, a, 0}}, draining: 1}},
	} {
		if got := planFor(&c.frontend, c.have); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
