package conntrack

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"keelson/network/proxy/service"
)

func TestWhichFlowsAreStale(t *testing.T) {
	ip := netip.MustParseAddr
	serving := []service.Backend{{IP: ip("10.0.0.1"), Port: 53}, {IP: ip("10.0.0.2"), Port: 53}}
	batch := targets{
		{IP: ip("10.96.0.10"), Port: 53, Protocol: service.UDP}: serving,
		{IP: ip("10.96.0.11"), Port: 53, Protocol: service.UDP}: nil,
		{IP: ip("0.0.0.0"), Port: 30053, Protocol: service.UDP}: serving,
	}
	for _, c := range []struct {
		name, destination, replier string
		want                       bool
	}{
		{"to a serving backend", "10.96.0.10:53", "10.0.0.2:53", false},
		{"to a backend that left", "10.96.0.10:53", "10.0.0.3:53", true},
		{"to a backend's old port", "10.96.0.10:53", "10.0.0.1:5353", true},
		{"from before the rules", "10.96.0.10:53", "10.96.0.10:53", true},
		{"to a Service without endpoints", "10.96.0.11:53", "10.0.0.1:53", true},
		{"to another Service", "10.96.0.12:53", "10.0.0.3:53", false},
		{"to a NodePort", "192.0.2.1:30053", "10.0.0.3:53", true},
		{"to the same port on another host", "192.0.2.2:30053", "192.0.2.2:30053", false},
	} {
		f := flow{netip.MustParseAddrPort(c.destination), netip.MustParseAddrPort(c.replier)}
		if got := batch.stale(f, map[netip.Addr]bool{ip("192.0.2.1"): true}); got != c.want {
			t.Errorf("a flow %s: stale is %t, want %t", c.name, got, c.want)
		}
	}
}

func TestSettingsRaiseLimitsAndLeaveTheRest(t *testing.T) {
	root := t.TempDir()
	files := map[string][2]string{ // before and after
		sysctl + "max": {"1000000\n", "1000000\n"},
		"sys/module/nf_conntrack/parameters/hashsize": {"16384\n", "32768"},
		sysctl + "tcp_timeout_established":            {"432000\n", "86400"},
		sysctl + "udp_timeout":                        {"30\n", "30\n"},
	}
	for name, values := range files {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(values[0]), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	err := Settings{Max: 131072, TCPEstablished: 24 * time.Hour, TCPBeLiberal: true}.Apply(root)
	if err == nil || !strings.Contains(err.Error(), "tcp_be_liberal") {
		t.Errorf("got %v, want the missing sysctl named", err)
	}
	for name, values := range files {
		if got, err := os.ReadFile(filepath.Join(root, name)); err != nil || string(got) != values[1] {
			t.Errorf("%s has %q, %v; want %q", name, got, err, values[1])
		}
	}
}
