package config

import (
	"strings"
	"testing"
)

func TestEachFlagMeansWhatItDoesToStock(t *testing.T) {
	c := parse(t, "--proxy_mode=ipvs", "", "--version=v1.34.3-gke.1", "--feature-gates=", "--feature-gates=MemoryQoS = true,", "--bind-address=",
		"--metrics-bind-address=127.0.0.010:1", "--boot-id-file=/x", "-v=010")
	if c.VersionLine != "" || c.Mode != "ipvs" || c.Verbosity != 10 || !c.BindAddress.IsUnspecified() || c.MetricsAddress.String() != "127.0.0.10:1" {
		t.Errorf("got %+v", c.Config)
	}
	for arg, want := range map[string]string{"--version": "Kubernetes v1.", "--version=raw": `version.Info{Major:"1"`} {
		if line := parse(t, arg).VersionLine; !strings.HasPrefix(line, want) {
			t.Errorf("%s prints %q", arg, line)
		}
	}
}

func TestAGateThatChangesServicesStopsTheStart(t *testing.T) {
	for _, arg := range []string{"--feature-gates=TopologyAwareHints=false", "--config=" + write(t, header+"featureGates: {TopologyAwareHints: false}")} {
		if _, err := Parse([]string{arg}); err == nil || !strings.Contains(err.Error(), "TopologyAwareHints=false") {
			t.Errorf("%s: got %v", arg, err)
		}
	}
}

func TestAGateIsJudgedInTheModeThatOverridesTheFiles(t *testing.T) {
	for _, test := range []struct {
		file, override string
		starts         bool
	}{{"ipvs", "", false}, {"ipvs", "iptables", true}, {"iptables", "ipvs", false}} {
		_, err := LoadInMode(write(t, header+"featureGates: {KubeProxyIPVS: false}\nmode: "+test.file), test.override)
		if (err == nil) != test.starts {
			t.Errorf("%+v: got %v", test, err)
		}
	}
}

func TestAGateStopsTheStartOnlyInAModeThatItConcerns(t *testing.T) {
	const localhost = "--feature-gates=KubeProxyNFTablesLocalhostNodePorts=true "
	for line, starts := range map[string]bool{
		"--feature-gates=KubeProxyIPVS=false":                                      true,
		"--feature-gates=KubeProxyIPVS=false --proxy-mode=ipvs":                    false,
		localhost + "--nodeport-addresses=localhost":                               true,
		localhost + "--nodeport-addresses=all --proxy-mode=nftables":               true,
		localhost + "--nodeport-addresses=primary,localhost --proxy-mode=nftables": false,
	} {
		if _, err := Parse(strings.Fields(line)); (err == nil) != starts {
			t.Errorf("%s: got %v", line, err)
		}
	}
}
