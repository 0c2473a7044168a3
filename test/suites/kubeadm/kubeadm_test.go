package kubeadm

import (
	"context"
	_ "embed"
	"flag"
	"strings"
	"testing"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/suites/dist"
)

//go:embed files/systemctl
var systemctl string

// cluster is set once. Its first two nodes are for kubeadm, and the others join the lab's own control plane.
var cluster *lab.Cluster

var upgradeTo = flag.String("upgrade-to", "", "the next release, to upgrade to in place of the lab's own")

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "kubeadm", Nodes: make([]lab.Agent, 4)}, func(c *lab.Cluster) error {
		cluster = c
		return nil
	})
}

// These checks are about the host. The others, such as the kubelet's version and free ports, stay on.
const ignored = "SystemVerification,NumCPU,Mem,Swap"

const kubeletFields = `cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
maxOpenFiles: 20000
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}`

const proxyConfig = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: iptables
oomScoreAdj: 0
conntrack: {maxPerCore: 0}`

// bare makes a lab node a machine that has packages, and has never been in a cluster.
func bare(c *Cluster, node *lab.Node, debs dist.Debs) Machine {
	m := Machine{Host: node, Name: node.Name, IP: node.IP, Explain: func(context.Context) string {
		lines := labtest.Lines(labtest.AgentLog(node))
		return strings.Join(lines[max(len(lines)-50, 0):], "\n")
	}}
	c.Must(dist.Install(c.Context(), node, debs.Keelson, debs.Kubelet))
	for path, text := range map[string]string{
		"/usr/local/bin/systemctl": systemctl,
		"/etc/keelson/proxy.yaml":  proxyConfig,
		"/etc/default/kubelet":     `KUBELET_EXTRA_ARGS="--pod-network=bridge --proxy-config=/etc/keelson/proxy.yaml"`,
	} {
		c.Must(node.WriteFile(c.Context(), path, text+"\n", 0o755))
	}
	c.On(m, "rm -r /etc/kubernetes/* /etc/cni/net.d/* /var/lib/kubelet /var/lib/kube-proxy; ln -sf "+cluster.Cache.Find("kubeadm")+" /usr/local/bin/")
	c.Must(node.RestartRuntime(c.Context())) // it would keep the lab's CNI configuration
	return m
}

func TestInitJoinUpgradeAndReset(t *testing.T) {
	c := &Cluster{T: t, Lab: cluster, WaitTimeout: 4 * time.Minute, Settings: Settings{
		Init:    "skipPhases: [addon/kube-proxy]\nnodeRegistration: {imagePullPolicy: Never, ignorePreflightErrors: [" + ignored + "]}",
		Upgrade: "ignorePreflightErrors: [" + ignored + "], imagePullPolicy: Never",
		Kubelet: kubeletFields,
	}}
	debs, err := dist.Pack(t.Context(), cluster)
	c.Must(err)
	c.First = bare(c, cluster.Nodes[0], debs)
	worker := bare(c, cluster.Nodes[1], debs)

	c.Init()
	c.Join(worker, "--ignore-preflight-errors="+ignored)
	c.On(worker, "grep -q kubelet-client-current.pem /etc/kubernetes/kubelet.conf; test ! -e /etc/kubernetes/bootstrap-kubelet.conf")
	c.Serve(worker)
	c.Call(c.First)
	c.Call(worker)

	before := c.ReadyPod("default", "app=web").Status.ContainerStatuses[0].ContainerID
	if *upgradeTo == "" {
		c.Upgrade("--ignore-preflight-errors="+ignored, "kube-apiserver", "kube-scheduler")
	} else {
		c.UpgradeTo(*upgradeTo, "--ignore-preflight-errors="+ignored)
	}
	c.Call(worker)
	if after := c.ReadyPod("default", "app=web").Status.ContainerStatuses[0].ContainerID; after != before {
		t.Errorf("the upgrade replaced the container %s with %s", before, after)
	}

	for _, m := range []Machine{worker, c.First} {
		c.Reset(m, " /(var/lib/kubelet|run/netns|run/containerd)/")
	}
}
