// Package netpolicy runs a sample of upstream's specs for NetworkPolicy in IPVS mode, which needs the kernel of a virtual machine.
//
// The test needs root and bin/keelson. KEELSON_TEST_LAB may name a running lab with the built-in network and no nodes, whose machine is then kept.
package netpolicy

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/vm/machine"
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	vm      *machine.Machine
)

func TestMain(m *testing.M) { labtest.Main(m, lab.Options{Name: "vmpolicy", Bridge: true}, prepare) }

func prepare(c *lab.Cluster) error {
	cluster, vm = c, machine.New(c, machine.Options{})
	ctx, cancel := context.WithTimeout(context.Background(), 40*time.Minute)
	defer cancel()
	if _, err := lab.Setup(ctx, lab.Options{Version: c.Cache.Version}, true); err != nil {
		return err
	}
	startKeelson := func(ctx context.Context) error {
		return vm.StartKeelson(ctx, lab.Agent{
			Config: "cgroupDriver: systemd\nruntimeRequestTimeout: 5m\n", ProxyConfig: "mode: ipvs", Flags: []string{"--pod-network=bridge"},
		})
	}
	for _, step := range []func(context.Context) error{vm.Start, vm.StartRuntime, startKeelson} {
		if err := step(ctx); err != nil {
			return errors.Join(fmt.Errorf("%w\n%s", err, vm.Explain(ctx)), vm.SaveJournal(ctx))
		}
	}
	return nil
}

// Each spec connects from each of its pods to the Service of each, so every connection passes IPVS.
func TestUpstreamSpecsPassInIPVSMode(t *testing.T) {
	for _, spec := range []string{
		"should enforce policy based on PodSelector and NamespaceSelector",
		"should allow egress access on one named port",
		"should enforce except clause while egress access to server in CIDR block",
	} {
		t.Run(spec, func(t *testing.T) {
			out, err := cluster.Hub.Command(t.Context(), cluster.Cache.Find("e2e.test"), "--kubeconfig", cluster.AdminKubeconfig(),
				"--provider=skeleton", "--disable-log-dump", "--ginkgo.no-color", "--ginkgo.silence-skips",
				"--ginkgo.focus=Netpol .* "+regexp.QuoteMeta(spec)+` \[`).CombinedOutput()
			if err != nil || !strings.Contains(string(out), "-- 1 Passed") {
				t.Errorf("want one spec to pass: %v\n%s\n%s", err, out, vm.Explain(t.Context()))
			}
		})
	}
	if rules, err := vm.Shell(t.Context(), "ipvsadm --save -n"); err != nil || !strings.Contains(rules, "-A -t 10.96.0.1:443") {
		t.Errorf("IPVS does not serve the cluster's Services: %v\n%s", err, rules)
	}
}
