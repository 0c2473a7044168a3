package diagnose

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"keelson/internal/ipfamily"
	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

func TestAServiceGetsAnAllClearOnlyForWhatWasTried(t *testing.T) {
	backend, vip := netip.MustParseAddrPort("10.244.1.7:8080"), netip.MustParseAddrPort("10.96.0.5:80")
	web := service.Frontend{
		Address:  service.Address{IP: vip.Addr(), Port: vip.Port(), Protocol: service.TCP},
		Backends: []service.Backend{{IP: backend.Addr(), Port: backend.Port()}},
	}
	also := func(edit func(*service.Frontend)) func(*serviceFacts) {
		return func(f *serviceFacts) {
			other := web
			edit(&other)
			f.Frontends = append(f.Frontends, other)
		}
	}
	for name, c := range map[string]struct {
		edit                 func(*serviceFacts)
		client               string
		fails                bool
		step, words, untried string
	}{
		"whole":                    {client: "10.244.1.9"},
		"its own pod as a client":  {client: "10.244.1.7"},
		"no pod":                   {untried: "the path from a pod"},
		"a pod of another family":  {client: "fd00::9", untried: "the path from a pod"},
		"its own pod, with a hook": {edit: func(f *serviceFacts) { f.mode = "ebpf" }, client: "10.244.1.7", untried: "FORWARD DROP"},
		"a drop":                   {client: "10.244.1.9", fails: true, step: "from a pod", words: "FORWARD DROP"},
		"UDP":                      {edit: also(func(f *service.Frontend) { f.Protocol = service.UDP }), client: "10.244.1.9", untried: "port 80/UDP"},
		"SCTP":                     {edit: also(func(f *service.Frontend) { f.Protocol = service.SCTP }), client: "10.244.1.9", untried: "port 80/SCTP"},
		"a NodePort": {edit: also(func(f *service.Frontend) { f.Kind, f.IP = service.NodePort, ipfamily.IPv4.Any() }),
			client: "10.244.1.9", untried: "from outside to NodePort"},
		"many backends": {edit: func(f *serviceFacts) {
			for port := range uint16(10) {
				f.Frontends[0].Backends = append(f.Frontends[0].Backends, service.Backend{IP: backend.Addr(), Port: port + 1})
			}
		}, client: "10.244.1.9", untried: "3 more backends"},
		"a failing write": {edit: func(f *serviceFacts) {
			f.failing = []writes.Failure{{Write: writes.Write{Kind: "Service rules"}, Err: errors.New("no space left")}}
		}, client: "10.244.1.9", step: "write Service rules", words: "no space left"},
	} {
		t.Run(name, func(t *testing.T) {
			f := serviceFacts{
				Snapshot: service.Snapshot{Endpoints: []service.Endpoint{{IP: backend.Addr(), Ready: true}}, Frontends: []service.Frontend{web}},
				dials:    map[netip.AddrPort]error{}, client: client{dials: map[netip.AddrPort]error{}}, drops: []string{"`iptables -P FORWARD DROP`"},
			}
			if c.edit != nil {
				c.edit(&f)
			}
			for _, frontend := range f.Frontends {
				f.kernel = append(f.kernel, service.Listing{Address: frontend.Address, Backends: backendsOf(frontend)})
			}
			for _, address := range f.fromNode() {
				f.dials[address] = nil
			}
			if c.client != "" {
				for _, address := range f.fromPod([]netip.Addr{netip.MustParseAddr(c.client)}) {
					if f.client.dials[address] = nil; c.fails {
						f.client.dials[address] = context.DeadlineExceeded
					}
				}
			}
			report := explainService(f)
			expect(t, report, c.step, c.words)
			if got := strings.Join(report.Untried, "\n"); !strings.Contains(got, c.untried) || len(report.Untried) != min(len(c.untried), 1) {
				t.Errorf("untried: %q, want %q", got, c.untried)
			}
		})
	}
}
