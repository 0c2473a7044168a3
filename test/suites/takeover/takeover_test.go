package takeover

import (
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestABusyNodeGoesToKeelsonAndBackUndisturbed(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("an exclusive CPU needs a second one for the system")
	}
	f := begin(t)
	f.startPods()
	load, inside := f.startLoad(), f.inside()
	w := f.watchPods()
	check := func(when string) {
		t.Helper()
		f.Settle(node)
		f.AssertUnbroken(&load.Load, when)
		w.assertUndisturbed(when)
		if now := f.inside(); now != inside {
			t.Fatalf("%s, pods see\n%s\nin place of\n%s", when, now, inside)
		}
	}
	move := func(group string) {
		t.Helper()
		for _, pod := range load.moveTo(group) {
			w.add(pod)
		}
	}
	check("on stock")

	// The first mode is kube-proxy's own, whose chains are shared. The second leaves hooks and a table.
	for round, mode := range []string{"iptables", "ebpf"} {
		install := []string{"install", asAdmin}
		if round > 0 { // the cluster is prepared by now, so the node's own credentials do
			install = []string{"install", "--proxy-mode=" + mode}
		}
		f.succeed(install...)
		f.Eventually("Keelson to serve in mode "+mode, func() error {
			reply, err := node.HTTP(nil).Get("http://127.0.0.1:10249/proxyMode")
			if err != nil {
				return err
			}
			defer func() { _ = reply.Body.Close() }()
			got, err := io.ReadAll(reply.Body)
			return labtest.Want(string(got) == mode && !f.hasKubeProxy(), "the mode is %q (error: %v), or kube-proxy is still there", got, err)
		})
		f.contains(f.agent(), keelson+" --kubeconfig", "--node-labels=from=kubeadm")
		f.contains(f.On(node, "cat /etc/keelson/kube-proxy.yaml"), "clusterCIDR: 10.244.0.0/16")
		f.Must(awaitKubeProxy(f.Ctx))
		move("switched-" + mode)
		check("on Keelson in mode " + mode)
		f.assertInstalledOnce(install)

		// Stock has no record of these, unless Keelson writes one.
		size := int64(50 + 10*round)
		born := f.Start(resizable("born-"+mode, v1.RestartContainer))
		w.add(f.resize(born.Name, size, 1))
		w.add(f.Start(resizable("unresized-"+mode, v1.RestartContainer)))
		f.resize("in-place", size, 0)
		if round == 0 { // it would fit, but for the exclusive CPU
			cpu := f.allocatable(v1.ResourceCPU)
			f.askFor("deferred", cpu.MilliValue()-100)
		}
		f.Await("deferred", "has its resize deferred", isDeferred)

		w.do(func() { w.stockStarts = true })
		f.succeed("uninstall")
		f.contains(f.agent(), "/kubelet --kubeconfig")
		if rules := f.On(node, "iptables-save; nft list tables"); strings.Contains(strings.ToLower(rules), "keelson") || !strings.Contains(rules, "KUBE-SVC-") {
			t.Fatalf("want kube-proxy's rules alone, got:\n%s", rules)
		}
		move("stock-" + fmt.Sprint(round))
		f.Await("probed", "is Ready again", labtest.IsReady)
		check("back on stock after mode " + mode)
		f.Await("deferred", "still has its resize deferred", isDeferred)
		for name, want := range map[string]int64{"resized": 40, "in-place": size, born.Name: size} {
			f.Await(name, "has kept its size", func(pod *v1.Pod) bool { return hasCPU(pod, want) })
		}
		w.do(func() { w.stockStarts = false })
		f.contains(f.succeed("uninstall"), "not installed")
	}
}

func (f fixture) hasKubeProxy() bool {
	f.Helper()
	return f.Kubectl("get", "pods", "--namespace=kube-system", "--selector=k8s-app=kube-proxy", "--field-selector=spec.nodeName="+node.Name, "-o=name") != ""
}

// assertInstalledOnce checks that neither command disturbs a running Keelson, and that a second one does not start.
func (f fixture) assertInstalledOnce(install []string) {
	f.Helper()
	out, err := f.unchangedBy(install...)
	f.Must(err)
	f.contains(out, "installed and running already")
	out, err = f.unchangedBy("uninstall", "--dry-run")
	f.Must(err)
	f.contains(out, dropIn, "Remove Keelson's hooks and tables")
	_, err = node.Run(f.Ctx, "timeout", "60", keelson, "--kubeconfig", lab.KubeletKubeconfig, "--config", lab.KubeletConfigFile)
	f.contains(fmt.Sprint(err), "another Keelson is running")
}
