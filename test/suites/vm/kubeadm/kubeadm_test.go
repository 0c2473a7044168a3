// Package kubeadm tests Keelson's packages under kubeadm and real systemd, in a virtual machine.
//
// The kubelet has the configuration, the flags, the slice and the drop-in that kind gives its nodes.
package kubeadm

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/vm/debian"
	"keelson/test/harness/vm/machine"
	"keelson/test/suites/dist"
	"keelson/test/suites/kubeadm"
)

// cluster is set once, before any test runs.
var cluster *lab.Cluster

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "vm-kubeadm"}, func(c *lab.Cluster) error {
		cluster = c
		return nil
	})
}

// kind skips the preflight checks too. They give the runtime two seconds to answer.
const initFields = `skipPhases: [preflight, addon/kube-proxy]
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
  kubeletExtraArgs:
    - {name: node-ip, value: %s}
    - {name: provider-id, value: %q}
    - {name: node-labels, value: ""}`

const providerID = "kind://podman/kind/kind-control-plane"

// The first paragraph is kind's.
const kubeletFields = `cgroupDriver: systemd
cgroupRoot: /kubelet
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}

runtimeRequestTimeout: 10m
shutdownGracePeriod: 3m
shutdownGracePeriodCriticalPods: 90s`

// A whole control plane is more than one emulated processor can carry: after a boot, its parts time each other out for good.
func lighten(s kubeadm.Settings) kubeadm.Settings {
	args := func(flags string) (list string) {
		for _, flag := range strings.Fields(flags) {
			name, value, _ := strings.Cut(flag, "=")
			list += fmt.Sprintf("{name: %s, value: %q},", name, value)
		}
		return list
	}
	s.Etcd = args("heartbeat-interval=1000 election-timeout=5000 log-level=error")
	s.APIServer = args(`watch-cache=false enable-priority-and-fairness=false etcd-count-metric-poll-period=0 feature-gates=SizeBasedListCostEstimate=false
		etcd-healthcheck-timeout=1m etcd-readycheck-timeout=1m`)
	s.Controllers = args("leader-elect=false controllers=" + strings.Join(strings.Fields(`deployment replicaset endpointslice
		serviceaccount root-ca-cert-publisher csrapproving csrsigning nodeipam nodelifecycle clusterrole-aggregation`), ","))
	s.Scheduler = args("leader-elect=false")
	return s
}

// slice stands for kind's 11-kind.conf, whose script refuses a root cgroup that has the kernel's threads.
const slice = `[Service]
Slice=kubelet.slice
WatchdogSec=10min
ExecStartPre=sh -c 'cd /sys/fs/cgroup; for group in . kubelet.slice; do echo +cpu +cpuset +io +memory +pids +hugetlb >$$group/cgroup.subtree_control; done'
`

// install gives the machine the packages, and kind's files for the kubelet.
func install(c *kubeadm.Cluster, vm *machine.Machine) {
	ctx := c.Context()
	debs, err := dist.Pack(ctx, cluster)
	c.Must(err)
	c.Must(vm.CopyIn(ctx, debs.Keelson, "/root/keelson.deb", 0o644))
	c.Must(vm.CopyIn(ctx, debs.Kubelet, "/root/keelson-kubelet.deb", 0o644))
	c.On(c.First, "dpkg --install /root/keelson.deb /root/keelson-kubelet.deb")
	const states = "systemctl is-enabled keelson kubelet || true; systemctl is-active keelson kubelet || true"
	if got := strings.Join(strings.Fields(c.On(c.First, states)), " "); got != "disabled disabled inactive inactive" {
		c.Errorf("just after the install, the two units are %s", got)
	}

	download := exec.CommandContext(ctx, "go", "mod", "download", "-json", "sigs.k8s.io/kind@v0.30.0")
	download.Dir = "/"
	out, err := debian.Output(download)
	c.Must(err)
	var kind struct{ Dir string }
	c.Must(json.Unmarshal([]byte(out), &kind))
	for _, path := range []string{"/etc/systemd/system/kubelet.slice", "/etc/systemd/system/kubelet.service.d/10-kubeadm.conf", "/etc/default/kubelet"} {
		c.Must(vm.CopyIn(ctx, filepath.Join(kind.Dir, "images/base/files", path), path, 0o644))
	}
	c.Must(vm.WriteFile(ctx, "/etc/systemd/system/kubelet.service.d/11-slice.conf", slice, 0o644))
	c.On(c.First, "sed -i 's/^KUBELET_EXTRA_ARGS=/&--pod-network=bridge --proxy-mode=iptables /' /etc/default/kubelet; systemctl enable kubelet")
}

func TestInitRebootUpgradeAndReset(t *testing.T) {
	vm := machine.New(cluster, machine.Options{Memory: 4096, Programs: []string{"kubeadm"}})
	c := &kubeadm.Cluster{
		T: t, Lab: cluster, WaitTimeout: 15 * time.Minute,
		First: kubeadm.Machine{Host: vm, Name: vm.Name, IP: vm.IP, Explain: func(ctx context.Context) string {
			return fmt.Sprintf("%s\n(saving the journal: error %v)", vm.Explain(ctx), vm.SaveJournal(ctx))
		}},
		Settings: lighten(kubeadm.Settings{
			Init: fmt.Sprintf(initFields, vm.IP, providerID), Upgrade: "skipPhases: [preflight]", Kubelet: kubeletFields,
		}),
	}
	c.Must(vm.Start(t.Context()))
	c.Must(vm.StartRuntime(t.Context()))
	install(c, vm)

	c.Init()
	if got := c.Node(c.First).Spec.ProviderID; got != providerID {
		t.Errorf("the Node has the provider ID %q", got)
	}
	if got := c.On(c.First, "cat /proc/$(pgrep -xo etcd)/cgroup"); !strings.Contains(got, "/kubelet.slice/kubelet-kubepods.slice/") {
		t.Errorf("etcd is in the cgroup %s, outside cgroupRoot", got)
	}
	c.Serve(c.First)
	c.Call(c.First)

	t.Log("Switching the machine off and on")
	c.Must(vm.PressPowerButton(t.Context()))
	c.Must(vm.WaitOff(t.Context()))
	c.Must(vm.Start(t.Context()))
	c.AwaitReady()
	c.Call(c.First)

	c.Upgrade("", "kube-scheduler")
	c.Call(c.First)
	// kubeadm does not wait as long as an emulated CNI plugin takes, so the runtime's own mounts may stay.
	c.Reset(c.First, " /var/lib/kubelet/")
}
