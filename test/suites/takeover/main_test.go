// Package takeover tests doctor, install and uninstall on a busy node. Both nodes start
// as stock, with kube-proxy as a DaemonSet; node1's kubelet runs under a stand-in for systemd.
package takeover

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

const (
	keelson     = "/opt/bin/keelson"
	systemctl   = "/opt/bin/systemctl"
	adminConfig = "/etc/kubernetes/admin.conf"
	dropIn      = "/etc/systemd/system/kubelet.service.d/zz-keelson.conf"
	asAdmin     = "--admin-kubeconfig=" + adminConfig
)

var (
	//go:embed testdata/systemctl
	systemctlScript string
	//go:embed testdata/kube-proxy.yaml
	kubeProxyManifest string
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	// node is the one that changes hands.
	node, other *lab.Node
	storage     *rig.Rig
	// devicePlugin is the program's path, on the nodes too.
	devicePlugin string
)

func TestMain(m *testing.M) {
	agents := []lab.Agent{
		{Kind: lab.Stock, NoProxy: true, Config: "cpuManagerPolicy: static\nkubeReserved: {cpu: 500m}"},
		{Kind: lab.Stock, NoProxy: true},
	}
	labtest.Main(m, lab.Options{Name: "takeover", Nodes: agents}, func(c *lab.Cluster) (err error) {
		ctx := context.Background()
		cluster, node, other = c, c.Nodes[0], c.Nodes[1]
		program, err := labtest.Program()
		if err != nil {
			return err
		}
		// The checkout may be somewhere that a unit cannot rely on.
		for _, on := range c.Nodes {
			if _, err := on.Run(ctx, "install", "-D", program, keelson); err != nil {
				return err
			}
		}
		if devicePlugin, err = c.Cache.KubernetesTool(ctx, "sample-device-plugin", "k8s.io/kubernetes/test/images/sample-device-plugin"); err != nil {
			return err
		}
		if err := errors.Join(startUnit(ctx), labtest.PushPeer(ctx, c), deployKubeProxy(ctx)); err != nil {
			return err
		}
		storage, err = rig.Start(ctx, c)
		return err
	})
}

// startUnit moves the kubelet into a unit with the files of kubeadm's packages.
func startUnit(ctx context.Context) error {
	admin, err := cluster.Kubeconfig("admin", "system:masters")
	program := cluster.Cache.Find("kubelet")
	for path, text := range map[string]string{
		systemctl:                             systemctlScript,
		adminConfig:                           string(admin),
		"/var/lib/kubelet/kubeadm-flags.env":  `KUBELET_KUBEADM_ARGS="--node-ip=` + node.IP + ` --node-labels=from=kubeadm"` + "\n",
		"/etc/systemd/system/kubelet.service": "[Service]\nExecStart=" + program + "\nRestart=always\n",
		"/etc/systemd/system/kubelet.service.d/10-kubeadm.conf": `[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--kubeconfig=` + lab.KubeletKubeconfig + `"
Environment="KUBELET_CONFIG_ARGS=--config=` + lab.KubeletConfigFile + `"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=` + program + " $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS\n",
	} {
		err = errors.Join(err, node.WriteFile(ctx, path, text, 0o700))
	}
	if err := errors.Join(err, node.Stop(ctx)); err != nil {
		return err
	}
	_, err = node.Run(ctx, "sh", "-c", systemctl+" daemon-reload && "+systemctl+" restart kubelet")
	return err
}

// deployKubeProxy makes its image from the lab's kube-proxy, and the host's iptables and shell.
func deployKubeProxy(ctx context.Context) error {
	multi, err := filepath.EvalSymlinks("/usr/sbin/iptables")
	if err != nil {
		return err
	}
	extensions, _ := filepath.Glob("/usr/lib/*/xtables/*.so") // the pattern is sound
	files := append(extensions, multi, "/bin/sh")
	libraries, err := exec.CommandContext(ctx, "ldd", files...).Output()
	if err != nil {
		return fmt.Errorf("list the libraries of iptables: %w", err)
	}
	for _, match := range regexp.MustCompile(`(/\S+) \(0x`).FindAllStringSubmatch(string(libraries), -1) {
		files = append(files, match[1])
	}
	layer := registry.Layer{
		"usr/local/bin/kube-proxy": {Source: cluster.Cache.Find("kube-proxy")},
		// A stand-in for the program in upstream's images that redirects a log. It takes one flag.
		"go-runner": {Text: "#!/bin/sh\nshift\nexec \"$@\"\n", Mode: 0o755},
	}
	for _, file := range files {
		layer[strings.TrimPrefix(file, "/")] = registry.File{Source: file}
	}
	for _, name := range []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"} {
		layer["usr/sbin/"+name] = registry.File{Link: multi}
	}
	if _, err := cluster.PushImage("takeover/kube-proxy:test", registry.Config{}, layer); err != nil {
		return err
	}
	if err := cluster.Apply(ctx, strings.Replace(kubeProxyManifest, "API_SERVER", cluster.Config.Host, 1)); err != nil {
		return err
	}
	return awaitKubeProxy(ctx)
}

func awaitKubeProxy(ctx context.Context) error {
	_, err := cluster.Kubectl(ctx, "rollout", "status", "--namespace=kube-system", "--timeout=3m", "daemonset/kube-proxy")
	if err != nil {
		pods, _ := cluster.Kubectl(ctx, "describe", "pods", "--namespace=kube-system")
		logs, _ := cluster.Kubectl(ctx, "logs", "--namespace=kube-system", "--selector=k8s-app=kube-proxy")
		return fmt.Errorf("%w\n%s\n%s", err, pods, logs)
	}
	return nil
}

type fixture struct{ *labtest.Fixture }

// begin starts a test on a stock node, and leaves it one.
func begin(t *testing.T) fixture {
	f := fixture{labtest.Begin(t, cluster)}
	f.WaitTimeout = 2 * labtest.WaitTimeout
	f.Cleanup(func() { f.succeed("uninstall") })
	return f
}

// run runs Keelson on the node that has the stand-in.
func (f fixture) run(args ...string) (string, error) {
	return node.Run(f.Ctx, append([]string{"sh", "-c", `PATH=/opt/bin:$PATH exec "$@"`, "sh", keelson}, args...)...)
}

func (f fixture) succeed(args ...string) string {
	f.Helper()
	out, err := f.run(args...)
	f.Logf("keelson %s:\n%s", strings.Join(args, " "), out)
	f.Must(err)
	return out
}

// agent returns the unit's command line, after its process ID.
func (f fixture) agent() string {
	f.Helper()
	return f.On(node, `pid=$(`+systemctl+` show) && echo $pid $(tr '\0' ' ' </proc/$pid/cmdline)`)
}

func (f fixture) contains(text string, wanted ...string) {
	f.Helper()
	for _, part := range wanted {
		if !strings.Contains(text, part) {
			f.Fatalf("want %q in:\n%s", part, text)
		}
	}
}
