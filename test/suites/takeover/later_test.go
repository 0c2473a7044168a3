package takeover

import (
	"strconv"
	"strings"
	"testing"

	"keelson/test/harness/labtest"
)

// servedBy waits until the kernel has one proxy's rules, and none of the other's.
func (f fixture) servedBy(keelson bool) {
	f.Helper()
	f.Eventually("one proxy's rules alone", func() error {
		rules := f.On(node, "iptables-save; nft list tables")
		own, stock := strings.Contains(strings.ToLower(rules), "keelson"), strings.Contains(rules, "KUBE-SVC-")
		return labtest.Want(own == keelson && stock != keelson, "Keelson has rules: %t; kube-proxy has: %t", own, stock)
	})
}

func TestServicesFollowChangesWhenKubeProxyReturns(t *testing.T) {
	f := begin(t)
	load := f.startLoad()
	for _, mode := range []string{"iptables", "ebpf"} {
		f.succeed("install", asAdmin, "--proxy-mode="+mode)
		f.servedBy(true)
		// This is what "kubeadm upgrade" does to the DaemonSet.
		f.Kubectl("patch", "daemonset", "kube-proxy", "--namespace=kube-system", "--type=merge", `--patch={"spec":{"template":{"spec":{"affinity":null}}}}`)
		f.servedBy(false)
		load.moveTo("returned-" + mode)
		f.AssertUnbroken(&load.Load, "beside kube-proxy, in mode "+mode)
	}
	agent := f.agent()
	f.succeed("install", asAdmin)
	f.servedBy(true)
	f.AssertUnbroken(&load.Load, "once kube-proxy has left again")
	f.contains(f.agent(), agent)
}

func TestInstallCopiesAChangedConfigurationAndARemovedProgramGivesTheNodeBack(t *testing.T) {
	f := begin(t)
	before := f.Start(labtest.NewPod("bystander", node, labtest.Shell("app", labtest.Idle)))
	f.succeed("install", asAdmin, "--proxy-mode=nftables")

	stored := f.Kubectl("get", "configmap", "kube-proxy", "--namespace=kube-system", `-o=jsonpath={.data.config\.conf}`)
	store := func(text string) {
		f.Kubectl("patch", "configmap", "kube-proxy", "--namespace=kube-system", "--type=merge", `--patch={"data":{"config.conf":`+strconv.Quote(text)+`}}`)
	}
	store(stored + "\nnodePortAddresses: [172.30.0.0/16]\n")
	f.Cleanup(func() { store(stored) })
	f.contains(f.succeed("doctor", asAdmin), "configuration has changed")
	f.succeed("install", asAdmin)
	f.contains(f.On(node, "cat /etc/keelson/kube-proxy.yaml"), "172.30.0.0/16", "mode: nftables")
	f.contains(f.succeed("install", asAdmin), "installed and running already")
	store(stored)

	f.Must(node.WriteFile(f.Ctx, "/opt/bin/systemd-run", systemdRun, 0o700))
	f.On(node, "mv "+keelson+" /opt/removed")
	f.Cleanup(func() { f.On(node, "mv /opt/removed "+keelson) })
	f.On(node, "PATH=/opt/bin:$PATH systemctl restart kubelet")
	f.Eventually("the node to go back", func() error {
		_, err := node.Run(f.Ctx, "test", "-e", "/run/uninstalled")
		return err
	})
	f.contains(f.agent(), "/kubelet --kubeconfig")
	f.servedBy(false)
	f.On(node, "rm /run/uninstalled && test ! -e "+dropIn+" && test ! -e /var/lib/keelson/keelson")
	f.AssertUndisturbed(before)
}

// systemdRun stands in for systemd's: it starts the command apart from its caller.
const systemdRun = `#!/bin/bash
while [[ $1 == --* ]]; do shift; done
setsid sh -c '"$@" && touch /run/uninstalled' sh "$@" </dev/null >>/var/log/kubelet.log 2>&1 &
`
