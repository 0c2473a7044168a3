// Package kubeadm drives the real kubeadm on machines whose /usr/bin/kubelet is Keelson.
//
// Its own tests use lab nodes, with a stand-in for systemctl. Those of vm/kubeadm use a virtual machine.
package kubeadm

import (
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/programs"
)

// A Host is a lab node or a virtual machine.
type Host interface {
	Run(ctx context.Context, command ...string) (string, error)
	WriteFile(ctx context.Context, path, text string, mode fs.FileMode) error
}

// A Machine is a host with Keelson's packages, containerd, and kubeadm and ctr in /usr/local/bin.
type Machine struct {
	Host
	Name, IP string
	// Explain returns the end of its logs.
	Explain func(context.Context) string
}

// A Cluster is what kubeadm makes. Its methods end the test on any error.
type Cluster struct {
	*testing.T
	Lab         *lab.Cluster // lends its network and registry
	First       Machine      // runs the control plane
	Settings    Settings
	WaitTimeout time.Duration // limits each wait

	// release is the lab's, until UpgradeTo.
	release  programs.Cache
	machines []Machine
	client   *kubernetes.Clientset
}

// Must ends the test, with a description of the cluster, unless err is nil.
func (c *Cluster) Must(err error) {
	c.Helper()
	if err == nil {
		return
	}
	c.Error(err)
	ctx, cancel := context.WithTimeout(context.Background(), 4*time.Minute)
	defer cancel()
	if c.client != nil {
		for _, get := range []string{"nodes,pods -o=wide", "events --field-selector=type=Warning"} {
			out, err := c.Lab.Kubectl(ctx, strings.Fields("get --all-namespaces --request-timeout=30s "+get+" "+c.kubeconfigFlag())...)
			c.Logf("%s (error: %v):\n%s", get, err, out)
		}
	}
	const script = `timeout 60 keelson why node 2>&1; timeout 60 keelson pods 2>&1; tail -n 8 /var/log/pods/*/*/*.log 2>&1 | cut -c1-300`
	for _, m := range c.machines {
		out, err := m.Run(ctx, "sh", "-c", script)
		c.Logf("on %s (error: %v):\n%s\n%s", m.Name, err, out, m.Explain(ctx))
	}
	c.FailNow()
}

// Eventually waits until check returns nil.
func (c *Cluster) Eventually(what string, check func(context.Context) error) {
	c.Helper()
	c.Logf("%s waiting for %s", time.Now().Format(time.TimeOnly), what)
	ctx, cancel := context.WithTimeout(c.Context(), c.WaitTimeout)
	defer cancel()
	var last error
	for ; ctx.Err() == nil; time.Sleep(c.WaitTimeout / 300) {
		err := check(ctx)
		if err == nil {
			return
		} else if ctx.Err() == nil || last == nil {
			last = err
		}
	}
	c.Must(fmt.Errorf("waited %v for %s: %w", c.WaitTimeout, what, last))
}

// On runs a script that ends at its first error, and returns what it prints.
func (c *Cluster) On(m Machine, script string) string {
	c.Helper()
	ctx, cancel := context.WithTimeout(c.Context(), 2*c.WaitTimeout)
	defer cancel()
	out, err := shell(ctx, m, script)
	c.Must(err)
	return out
}

// shell leaves the lab's programs off the PATH, where kubeadm would find the stock kubelet.
func shell(ctx context.Context, m Machine, script string) (string, error) {
	out, err := m.Run(ctx, "env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "sh", "-ec", script)
	if err != nil {
		err = fmt.Errorf("%w\n%s", err, out)
	}
	return strings.TrimSpace(out), err
}

func (c *Cluster) kubeadm(m Machine, args string) {
	c.Helper()
	c.Logf("%s kubeadm %s on %s", time.Now().Format(time.TimeOnly), args, m.Name)
	c.On(m, "kubeadm "+args)
}

func (c *Cluster) kubeconfig() string     { return filepath.Join(c.Lab.Dir, "kubeadm.conf") }
func (c *Cluster) kubeconfigFlag() string { return "--kubeconfig=" + c.kubeconfig() }

// kubectl runs on the hub, whose processor is not emulated. It is tried until it succeeds.
func (c *Cluster) kubectl(input string, args ...string) {
	c.Helper()
	c.Eventually("kubectl "+strings.Join(args, " "), func(ctx context.Context) error {
		_, err := c.Lab.Hub.RunWithInput(ctx, input, append([]string{"kubectl", c.kubeconfigFlag()}, args...)...)
		return err
	})
}

// Init runs kubeadm init, applies the package's RBAC, and waits for the control plane and CoreDNS.
func (c *Cluster) Init() {
	c.Helper()
	c.release, c.machines = c.Lab.Cache, append(c.machines, c.First)
	c.pushImages()
	c.Must(c.First.WriteFile(c.Context(), "/etc/kubeadm/init.yaml", c.initConfig(), 0o644))
	for target, patch := range patches() {
		c.Must(c.First.WriteFile(c.Context(), patchFolder+"/"+target+".yaml", patch, 0o644))
	}
	c.kubeadm(c.First, "init --config=/etc/kubeadm/init.yaml")

	admin := []byte(c.On(c.First, "cat /etc/kubernetes/admin.conf"))
	c.Must(os.WriteFile(c.kubeconfig(), admin, 0o600))
	config, err := clientcmd.RESTConfigFromKubeConfig(admin)
	c.Must(err)
	config.Dial, config.Proxy = c.Lab.Hub.Dial, func(*http.Request) (*url.URL, error) { return nil, nil }
	c.client, err = kubernetes.NewForConfig(config)
	c.Must(err)

	for _, name := range []string{"node-rbac", "bridge-rbac"} {
		c.kubectl(c.On(c.First, "cat /usr/share/keelson/"+name+".yaml"), "apply", "--validate=false", "-f", "-")
	}
	c.AwaitReady()
	// kubeadm does this, and restarts the kubelet, only if it finds the rotated certificate.
	if c.On(c.First, "grep -c kubelet-client-current.pem /etc/kubernetes/kubelet.conf || true") == "0" {
		c.Error("kubeadm init did not point kubelet.conf at the rotated certificate")
	}
	if restarts := c.mirror("etcd").Status.ContainerStatuses[0].RestartCount; restarts != 0 {
		c.Errorf("etcd was restarted %d times during kubeadm init", restarts)
	}
}

// Join adds a worker with the command that kubeadm prints for that, and further flags.
func (c *Cluster) Join(m Machine, flags string) {
	c.Helper()
	c.machines = append(c.machines, m)
	command := c.On(c.First, "kubeadm token create --print-join-command")
	c.On(m, command+" "+flags)
	c.AwaitReady()
}

// UpgradeTo installs the next release's kubeadm, and upgrades the cluster with it. No kubelet is replaced.
func (c *Cluster) UpgradeTo(version, nodeFlags string) {
	c.Helper()
	c.release.Version = version
	changed := []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"}
	c.Must(c.release.InstallKubernetes(c.Context(), append(changed, "kubeadm")...))
	c.pushImages()
	for _, m := range c.machines {
		c.On(m, "ln -sf "+c.release.Find("kubeadm")+" /usr/local/bin/")
	}
	c.Upgrade(nodeFlags, changed...)
}

// Upgrade runs kubeadm's upgrade to its own version, with a change to some components' manifests.
// Then each worker is upgraded, with further flags, and each kubelet restarted.
func (c *Cluster) Upgrade(nodeFlags string, components ...string) {
	c.Helper()
	const hash = "kubernetes.io/config.hash"
	hashes, containers := map[string]string{}, map[string]string{}
	for _, name := range components {
		pod := c.mirror(name)
		hashes[name], containers[name] = pod.Annotations[hash], pod.Status.ContainerStatuses[0].ContainerID
		patch := fmt.Sprintf(`spec: {containers: [{name: %s, env: [{name: UPGRADED, value: "yes"}]}]}`, name)
		c.Must(c.First.WriteFile(c.Context(), patchFolder+"/"+name+"2.yaml", patch, 0o644))
	}
	etcd := c.mirror("etcd").Status.ContainerStatuses[0].ContainerID
	c.Must(c.First.WriteFile(c.Context(), "/etc/kubeadm/upgrade.yaml", c.upgradeConfig(), 0o644))
	// With no node open to pods, kubeadm skips a trial that needs upstream's pause image.
	c.kubectl("", "cordon", "--selector=kubernetes.io/os")
	c.kubeadm(c.First, "upgrade apply --config=/etc/kubeadm/upgrade.yaml")
	for _, m := range c.machines[1:] {
		c.kubeadm(m, "upgrade node "+nodeFlags)
	}
	for _, m := range c.machines {
		c.On(m, "systemctl restart kubelet")
	}
	c.kubectl("", "uncordon", "--selector=kubernetes.io/os")
	c.AwaitReady()
	for _, name := range components {
		if pod := c.mirror(name); pod.Annotations[hash] == hashes[name] || pod.Status.ContainerStatuses[0].ContainerID == containers[name] {
			c.Errorf("after the upgrade, %s has the hash %s (before: %s) and the container %s (before: %s)",
				name, pod.Annotations[hash], hashes[name], pod.Status.ContainerStatuses[0].ContainerID, containers[name])
		}
	}
	if c.mirror("etcd").Status.ContainerStatuses[0].ContainerID != etcd {
		c.Error("etcd was restarted, though its manifest did not change")
	}
}

// Reset runs kubeadm reset, after which no mount may match a regular expression, and no process of
// Keelson, the control plane or the workload may be left.
func (c *Cluster) Reset(m Machine, mounts string) {
	c.Helper()
	c.On(m, "grep -q ' /var/lib/kubelet/pods/' /proc/mounts")
	c.kubeadm(m, "reset --force")
	if left := c.On(m, "grep ' /var/lib/kubelet/' /proc/mounts || true; ls -A /var/lib/kubelet"); left != "" {
		c.Must(fmt.Errorf("kubeadm reset left on %s:\n%s", m.Name, left))
	}
	c.Eventually("the pods of "+m.Name+" to be gone", func(ctx context.Context) error {
		left, err := shell(ctx, m, "grep -E '"+mounts+"' /proc/mounts || true; pgrep -l '^(kube|etcd|coredns|httpd)' || true")
		if err != nil || left == "" {
			return err
		}
		// kubeadm gives the runtime two seconds for each pod, and only warns if that is too little.
		out, err := shell(ctx, m, "kubeadm reset phase cleanup-node 2>&1")
		return fmt.Errorf("left:\n%s\na further reset (error: %v) said:\n%s", left, err, out)
	})
}
