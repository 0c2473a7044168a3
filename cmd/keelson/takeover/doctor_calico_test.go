package takeover

import "testing"

func TestKeelsonsOwnNFTablesModeIsNotKubeProxysToCalico(t *testing.T) {
	for _, c := range []struct {
		serving, to            string
		installed, table, safe bool
	}{
		{"nftables", "nftables", true, false, true},
		{"nftables", "ebpf", true, false, true},
		{"nftables", "ipvs", true, false, false},
		{"nftables", "nftables", true, true, false},
		{"ebpf", "ebpf", true, true, false},
		{"nftables", "nftables", false, false, false},
	} {
		r := report{Safe: true}
		if r.reportCalico(calico{}, modeForCalico(c.serving, c.to, c.installed, c.table), c.to); r.Safe != c.safe {
			t.Errorf("%+v: got %+v", c, r.Findings)
		}
	}
}
