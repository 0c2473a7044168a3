package takeover

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// assertStopped checks that a command gives one verdict, and names its reason.
func (f fixture) assertStopped(out string, err error, reasons ...string) {
	f.Helper()
	if err == nil || strings.Contains(out, "It is safe") {
		f.Fatalf("want one verdict, that it is not safe; got %v after:\n%s", err, out)
	}
	f.contains(out, reasons...)
	f.contains(err.Error(), "not safe")
}

func TestInstallGivesOneVerdict(t *testing.T) {
	f := begin(t)
	out, err := other.Run(f.Ctx, "env", "PATH=/usr/sbin", keelson, "install", "--dry-run", "--no-proxy")
	f.assertStopped(out, err, "needs that unit")

	f.Kubectl("delete", "clusterrole,clusterrolebinding", "keelson:node-proxy", "--ignore-not-found")
	for _, command := range [][]string{{"doctor"}, {"install", "--dry-run"}} {
		out, err = f.unchangedBy(append(command, "--admin-kubeconfig="+lab.KubeletKubeconfig)...)
		f.assertStopped(out, err, "may not create clusterroles")
	}
}

func TestDoctorStopsAtAGateThatKeelsonCannotHonour(t *testing.T) {
	f := begin(t)
	f.setExtraFlags("--feature-gates=KubeletPSI=false")
	out, err := f.unchangedBy("doctor", asAdmin)
	f.assertStopped(out, err, "KubeletPSI=false")
}

const felixConfigurations = `apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: felixconfigurations.crd.projectcalico.org}
spec:
  group: crd.projectcalico.org
  scope: Cluster
  names: {kind: FelixConfiguration, plural: felixconfigurations}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]
`

func TestDoctorStopsASwitchThatWouldChangeCalicosDataplane(t *testing.T) {
	f := begin(t)
	agent := labtest.NewPod("calico", node, v1.Container{Name: "calico-node", Image: lab.Pause})
	agent.Spec.HostNetwork = true
	f.Create(agent)
	f.contains(f.succeed("doctor", asAdmin), "It is safe")

	// What Calico finds, and makes, beside a kube-proxy in nftables mode.
	for _, table := range []string{"kube-proxy", "calico"} {
		f.On(node, fmt.Sprintf("nft add table ip %s && nft add chain ip %[1]s services", table))
		f.Cleanup(func() { f.On(node, "nft delete table ip "+table) })
	}
	out, err := f.unchangedBy("doctor", asAdmin)
	f.assertStopped(out, err, `"nftablesMode":"Enabled"`)

	f.Must(cluster.Apply(f.Ctx, felixConfigurations))
	f.Cleanup(func() { f.Kubectl("delete", "crd", "felixconfigurations.crd.projectcalico.org") })
	f.Eventually("the new kind to be served", func() error {
		return cluster.Apply(f.Ctx, "apiVersion: crd.projectcalico.org/v1\nkind: FelixConfiguration\nmetadata: {name: default}\nspec: {nftablesMode: Enabled}")
	})
	f.contains(f.succeed("doctor", asAdmin), "Calico keeps its dataplane", "It is safe")
}
