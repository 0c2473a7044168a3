package iptables_test

import (
	"strings"
	"testing"

	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

func TestReleasesThatAreNotServedAreRefused(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	for version, served := range map[string]bool{
		"v1.4.21": false, "v1.6.1": false, "v1.6.2": true, "v1.8.2 (legacy)": true,
		"v1.8.2 (nf_tables)": false, "v1.8.3 (nf_tables)": false, "v1.8.4 (nf_tables)": true, "v1.8.11 (nf_tables)": true,
	} {
		fakePrograms(t, version)
		if err := iptables.Supported(t.Context()); (err == nil) != served || err != nil && !strings.Contains(err.Error(), "too old") {
			t.Errorf("%s: got %v", version, err)
		}
	}
}

// iptables 1.8.4 parses each word after a chain's name as another line, so only a comment may follow the name.
func TestChainsAreDeclaredAsRelease184CanReadThem(t *testing.T) {
	t.Parallel()
	if !dataplanetest.InNode(t) {
		return
	}
	n, network := newNode(t, "nft"), dataplanetest.NewNetwork(t)
	n.wrap(t, `if [ "$1" = --version ]; then echo "iptables v1.8.4 (nf_tables)"; exit; fi`, "")
	input, dataplane := n.wrapRestore(t, ""), n.open(dataplanetest.Settings())
	must(t, dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}))
	must(t, dataplane.Update(t.Context(), []service.Frontend{web(1, 4)}, nil))
	if script := readFile(t, input); strings.Count(script, "\n:") != 1 || strings.Count(script, " #\n") != 1 {
		t.Errorf("the update is:\n%s", script)
	}
	network.Client.Reaches(t, web(1, 4).Address, network.B)
}

func TestTheFirstReleasesRulesAreReplacedInPlace(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		if strings.Contains(dataplanetest.Run(t, "", "iptables", "--version"), "v1.8.7 (nf_tables)") {
			t.Skip("this program cannot write those rules")
		}
		n.suite().Upgrade(t, func() { n.restore(t, readFile(t, "testdata/first-release.rules")) })
	})
}
