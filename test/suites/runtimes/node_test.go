package runtimes

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func doctor() []string {
	return []string{"doctor", "--", "--kubeconfig=" + lab.KubeletKubeconfig, "--config=" + lab.KubeletConfigFile}
}

func TestTheDoctorFindsTheRuntimesPlugins(t *testing.T) {
	f := begin(t)
	f.says(doctor(), cluster.Runtime.Name()+" ", "its configuration and plugins are sound")
}

func TestANodeNamesItsBrokenNetwork(t *testing.T) {
	const file = "/etc/cni/net.d/10-lab.conflist"
	f := begin(t)
	usual := f.On(node, "cat "+file)
	write := func(text string) {
		f.Must(node.WriteFile(f.Ctx, file, text, 0o644))
		f.Must(node.RestartRuntime(f.Ctx)) // CRI-O never takes back that the network is ready
	}
	f.Cleanup(func() {
		write(usual)
		f.Eventually("the node to be Ready", func() error { return f.NodeIsReady(node) })
	})
	write("{\n\"name\": \"lab\"\n\"plugins\": []}")
	f.says([]string{"why", "node"}, file+", line 3")
	f.says(doctor(), file+", line 3")
}

func TestAnAddressFromBeforeTheBootIsReclaimed(t *testing.T) {
	f := begin(t)
	living := f.Start(idlePod("living", node, lab.Busybox))
	const leases = "/var/lib/cni/networks/lab/"
	leaked := leases + strings.TrimSuffix(node.PodCIDR, "0/24") + "250"
	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.WriteFile(f.Ctx, leaked, strings.Repeat("a", 64)+"\r\neth0", 0o600))
	f.On(node, "touch -d 2001-01-01 "+leases+"* /var/lib/cni/results/*")
	f.StartAgent(node)
	f.Eventually("the lease to go", func() error {
		_, err := node.Run(f.Ctx, "test", "!", "-e", leaked)
		return err
	})
	f.On(node, "test -e "+leases+living.Status.PodIP)
	f.AssertUndisturbed(living)
}

func TestSeriesHaveStocksLabels(t *testing.T) {
	f := begin(t)
	f.Create(idlePod(stock.Name, stock, lab.Busybox))
	f.Start(idlePod(node.Name, node, lab.Busybox))
	f.Await(stock.Name, "is Ready", labtest.IsReady)
	// Stock also reports the cgroups of CRI-O's monitors, with no name.
	named := regexp.MustCompile(`(?m)^container_(memory_working_set_bytes|network_receive_bytes_total)\{.*,name="[^"].*namespace="` + f.NS + `".*\}`)
	unique := regexp.MustCompile(`[0-9a-f]{64}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|node\d`)
	series := func(on *lab.Node) []string {
		text, _ := f.get(on, "metrics/cadvisor") // the wait reports that there are none
		found := map[string]bool{}
		for _, line := range named.FindAllString(string(text), -1) {
			labels := strings.FieldsFunc(unique.ReplaceAllString(line, "X"), func(r rune) bool { return strings.ContainsRune("{,}", r) })
			found[strings.Join(slices.Sorted(slices.Values(labels)), " ")] = true
		}
		return slices.Sorted(maps.Keys(found))
	}
	f.Eventually("the same series on both nodes", func() error {
		ours, theirs := series(node), series(stock)
		return labtest.Want(len(ours) >= 3 && slices.Equal(ours, theirs), "Keelson has\n%s\nand stock\n%s", strings.Join(ours, "\n"), strings.Join(theirs, "\n"))
	})
}

func TestAStaticPodCountsAReboot(t *testing.T) {
	const file = "/etc/kubernetes/manifests/web.json"
	f := begin(t)
	pod := idlePod("web", node, lab.Busybox)
	pod.APIVersion, pod.Kind, pod.Namespace = "v1", "Pod", f.NS
	manifest, err := json.Marshal(pod)
	f.Must(err)
	f.Must(node.WriteFile(f.Ctx, file, string(manifest), 0o644))
	f.Cleanup(func() { f.On(node, "rm "+file) })
	f.Await("web-"+node.Name, "is Ready", labtest.IsReady)

	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.PowerOff(f.Ctx))
	f.Must(node.PowerOn(f.Ctx))
	f.StartAgent(node)
	f.Await("web-"+node.Name, "has restarted once", labtest.Restarted("app", 1))
}
