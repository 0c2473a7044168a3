package network

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestWhatTellsPodsWithoutAConfiguration(t *testing.T) {
	for _, c := range []struct {
		kubeadm         string
		podsInNodeCIDRs bool
		want            string
	}{
		{"networking: {podSubnet: '10.244.0.0/16,fd00::/56', serviceSubnet: 10.96.0.0/12}", true, "[10.244.0.0/16 fd00::/56]"},
		{"networking: {podSubnet: 192.168.0.0/16}", false, "[192.168.0.0/16]"},
		{"networking: {serviceSubnet: 10.96.0.0/12}", true, "[10.244.1.0/24]"},
		{"", false, "[]"},
		{"{", false, "[]"},
	} {
		node := nodeFacts{podCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")}, clusterCIDRs: podSubnets(c.kubeadm)}
		if got := fmt.Sprint(node.usualPodCIDRs(c.podsInNodeCIDRs)); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
