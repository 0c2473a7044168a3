package machine

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/repo"
	"keelson/test/harness/vm/debian"
)

var (
	//go:embed files/containerd.toml
	containerdConfig string
	//go:embed files/containerd.service
	containerdUnit string
)

// copyNodeFiles gives the machine some folders of what the lab writes for a node.
func (m *Machine) copyNodeFiles(ctx context.Context, a lab.Agent, folders ...string) error {
	dir, err := m.cluster.WriteNodeFiles(m.options.Number, a)
	if err != nil {
		return err
	}
	archive, err := debian.Output(exec.CommandContext(ctx, "tar", append([]string{"-cf", "-", "-C", dir}, folders...)...))
	if err != nil {
		return err
	}
	_, err = m.RunWithInput(ctx, strings.NewReader(archive), "tar", "-xmf", "-", "-C", "/")
	return err
}

// StartRuntime makes containerd a service, with the systemd cgroup driver, that pulls every image
// from the lab's registry. It writes no CNI configuration.
func (m *Machine) StartRuntime(ctx context.Context) error {
	m.report("starting containerd")
	config := strings.Replace(containerdConfig, "enable_selinux = false", fmt.Sprint("enable_selinux = ", m.options.SELinux), 1)
	err := errors.Join(
		m.copyNodeFiles(ctx, lab.Agent{}, "etc/containerd/certs.d"),
		m.WriteFile(ctx, "/etc/containerd/config.toml", config, 0o644),
		m.WriteFile(ctx, "/etc/systemd/system/containerd.service", containerdUnit, 0o644),
		// The shims of containers that nobody stopped ignore SIGTERM, and a shutdown waits this long for them.
		m.WriteFile(ctx, "/etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultTimeoutStopSec=45\n", 0o644))
	if err != nil {
		return err
	}
	_, err = m.Shell(ctx, "mkdir -p /etc/cni/net.d; systemctl enable --now containerd")
	return err
}

// StartKeelson makes the machine a node of the lab's cluster, under the checkout's systemd unit, and waits
// until it is Ready. It replaces a Keelson that runs there, and leaves its pods. The agent's Program is one
// of the caller's files, and its Flags hold no spaces. Its Config must ask for the systemd cgroup driver.
func (m *Machine) StartKeelson(ctx context.Context, a lab.Agent) error {
	m.report("starting Keelson")
	checkout, err := repo.Root()
	if err != nil {
		return err
	}
	flags := []string{"--node-ip=" + m.IP}
	if !a.NoProxy {
		flags = append(flags, "--proxy-config="+lab.ProxyConfigFile)
	}
	err = errors.Join(
		m.copyNodeFiles(ctx, a, "etc/cni", "etc/kubernetes", "var/lib/kubelet", "var/lib/kube-proxy"),
		m.CopyIn(ctx, cmp.Or(a.Program, filepath.Join(checkout, "bin/keelson")), "/usr/bin/keelson", 0o755),
		m.CopyIn(ctx, filepath.Join(checkout, "systemd/keelson.service"), "/etc/systemd/system/keelson.service", 0o644),
		m.WriteFile(ctx, "/etc/default/keelson", "KEELSON_ARGS="+strings.Join(slices.Concat(flags, a.Flags), " ")+"\n", 0o644))
	if err != nil {
		return err
	}
	if _, err := m.Shell(ctx, "systemctl enable keelson; systemctl restart keelson"); err != nil {
		return err
	}
	return m.WaitReady(ctx)
}

// WaitReady waits until the machine's Node in the lab's cluster is Ready in this boot, has none of
// the taints that conditions bring, and answers the API server.
func (m *Machine) WaitReady(ctx context.Context) error {
	boot, err := m.ReadFile(ctx, "/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	return m.await(ctx, "the node to be Ready", func(ctx context.Context) error {
		node, err := m.cluster.Client.CoreV1().Nodes().Get(ctx, m.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		i := slices.IndexFunc(node.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady })
		if i < 0 || node.Status.NodeInfo.BootID != strings.TrimSpace(boot) {
			return errors.New("it has reported nothing since it booted")
		}
		if ready := node.Status.Conditions[i]; ready.Status != v1.ConditionTrue {
			return fmt.Errorf("%s: %s", ready.Reason, ready.Message)
		}
		for _, taint := range node.Spec.Taints {
			if strings.HasPrefix(taint.Key, "node.kubernetes.io/") {
				return fmt.Errorf("it has the taint %s", taint.Key)
			}
		}
		_, err = m.Get(ctx, "/healthz")
		return err
	})
}

// Get returns a page of the node's kubelet API, by way of the lab's API server.
func (m *Machine) Get(ctx context.Context, path string) ([]byte, error) {
	page, err := m.cluster.Client.RESTClient().Get().AbsPath("/api/v1/nodes", m.Name, "proxy", path).DoRaw(ctx)
	if err != nil {
		return nil, fmt.Errorf("get %s from %s: %w: %s", path, m.Name, err, page)
	}
	return page, nil
}
