package takeover

import (
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	wrapperDropIn = "/etc/systemd/system/kubelet.service.d/20-wrapper.conf"
	proxyManifest = "/etc/kubernetes/manifests/kube-proxy.manifest"
	// staticKubeProxy takes its command. Its metrics are on the node's own address.
	staticKubeProxy = `apiVersion: v1
kind: Pod
metadata: {name: kube-proxy, namespace: kube-system}
spec:
  hostNetwork: true
  containers:
  - name: kube-proxy
    image: registry.lab/takeover/kube-proxy:test
    command: %s
    env: [{name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]
    securityContext: {privileged: true}
    volumeMounts: [{name: credentials, mountPath: /credentials}]
  volumes: [{name: credentials, hostPath: {path: /var/lib/kube-proxy}}]
`
	staticFlags = "--kubeconfig=/credentials/kubeconfig.conf --cluster-cidr=10.244.0.0/16 --conntrack-max-per-core=0 --oom-score-adj=0 --metrics-bind-address=$(HOST_IP):10249"
)

func TestAWrappedKubeletAndAStaticKubeProxySwitchAndComeBack(t *testing.T) {
	const flags = " $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS"
	kubelet := cluster.Cache.Find("kubelet")
	for name, layout := range map[string]struct{ execStart, proxyCommand string }{
		"programs": {"/opt/bin/wrapper " + kubelet + flags, `[/go-runner, --also-stdout, /usr/local/bin/kube-proxy, "` + strings.ReplaceAll(staticFlags, " ", `", "`) + `"]`},
		"scripts":  {"/bin/sh -c 'export WRAPPED=1; exec " + kubelet + flags + "'", `[/bin/sh, -c, "exec kube-proxy ` + staticFlags + ` 1>>/kube-proxy.log 2>&1"]`},
	} {
		t.Run(name, func(t *testing.T) {
			f := fixture{labtest.Begin(t, cluster)}
			f.WaitTimeout = 2 * labtest.WaitTimeout
			manifest := fmt.Sprintf(staticKubeProxy, layout.proxyCommand)
			f.useLayout(layout.execStart, manifest)
			before := f.Start(labtest.NewPod("bystander", node, labtest.Shell("app", labtest.Idle)))

			f.contains(f.succeed("install", asAdmin, "--proxy-mode=nftables"), "Stop kube-proxy, by renaming "+proxyManifest)
			f.contains(f.agent(), keelson, "--proxy-config=", "--node-labels=from=kubeadm")
			f.contains(f.On(node, "tr '\\0' ' ' </proc/$("+systemctl+" show)/environ"), "WRAPPED=1")
			f.awaitProxyMode("nftables")
			f.contains(f.succeed("install"), "installed and running already")

			// Some distributions write the manifest again at each boot.
			f.Must(node.WriteFile(f.Ctx, proxyManifest, manifest, 0o644))
			f.awaitProxyMode("iptables")
			f.succeed("install")
			f.awaitProxyMode("nftables")
			f.AssertUndisturbed(before)

			f.succeed("uninstall")
			f.contains(f.agent(), "/kubelet --kubeconfig")
			f.awaitProxyMode("iptables")
			if got := f.On(node, "ls -A /etc/kubernetes/manifests; cat "+proxyManifest); got+"\n" != "kube-proxy.manifest\n"+manifest {
				t.Errorf("the manifests are:\n%s", got)
			}
		})
	}
}

// useLayout gives the unit another ExecStart, and the node a static kube-proxy, until the test ends.
func (f fixture) useLayout(execStart, manifest string) {
	const restart = systemctl + " daemon-reload && " + systemctl + " restart kubelet"
	awaitNone := func() {
		f.Eventually("kube-proxy to leave", func() error {
			pods := f.Kubectl("get", "pods", "--namespace=kube-system", "--field-selector=spec.nodeName="+node.Name, "-o=name")
			return labtest.Want(!strings.Contains(pods, "kube-proxy"), "the node has %s", pods)
		})
	}
	selectHost := func(value string) {
		f.Kubectl("patch", "daemonset", "kube-proxy", "--namespace=kube-system", "--type=merge", "-p",
			`{"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": `+value+`}}}}}`)
	}
	f.Cleanup(func() {
		f.succeed("uninstall")
		f.On(node, "rm -f "+wrapperDropIn+" "+proxyManifest+" && "+restart)
		awaitNone()
		selectHost("null")
		f.Must(awaitKubeProxy(f.Ctx))
	})
	selectHost(`"` + other.Name + `"`)
	awaitNone()
	f.Must(node.WriteFile(f.Ctx, "/opt/bin/wrapper", "#!/bin/sh\nWRAPPED=1 exec \"$@\"\n", 0o755))
	f.Must(node.WriteFile(f.Ctx, wrapperDropIn, "[Service]\nExecStart=\nExecStart="+execStart+"\n", 0o644))
	f.Must(node.WriteFile(f.Ctx, proxyManifest, manifest, 0o644))
	f.On(node, restart)
	f.awaitProxyMode("iptables")
}

// awaitProxyMode asks on the node's own address. kube-proxy is in iptables mode, and Keelson in another.
func (f fixture) awaitProxyMode(mode string) {
	f.Helper()
	f.Eventually("a proxy in mode "+mode, func() error {
		reply, err := node.HTTP(nil).Get("http://" + node.IP + ":10249/proxyMode")
		if err != nil {
			return err
		}
		defer func() { _ = reply.Body.Close() }()
		got, err := io.ReadAll(reply.Body)
		return labtest.Want(string(got) == mode, "the mode is %q (error: %v)", got, err)
	})
}

func TestInstallSaysHowToSwitchANodeOfRKE2(t *testing.T) {
	f := begin(t)
	const kubeconfig = "/var/lib/rancher/rke2/agent/kubelet.kubeconfig"
	f.On(other, "install -D "+lab.KubeletKubeconfig+" "+kubeconfig)
	f.StopAgent(other, syscall.SIGTERM)
	f.Must(other.Start(f.Ctx, lab.Agent{Kind: lab.Stock, NoProxy: true, Flags: []string{"--kubeconfig=" + kubeconfig}}))
	out, err := other.Run(f.Ctx, "env", "PATH=/usr/sbin", keelson, "install", "--dry-run", "--no-proxy")
	f.assertStopped(out, err, "kubelet-path: "+keelson)
}
