package dist

import (
	"context"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	debs    Debs
)

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "dist", Nodes: make([]lab.Agent, 2)}, func(c *lab.Cluster) (err error) {
		cluster = c
		debs, err = Pack(context.Background(), c)
		return err
	})
}

func TestThePackageAloneRunsPodsAndServices(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[0]
	checkout, err := repo.Root()
	f.Must(err)
	_, err = node.Run(f.Ctx, "sh", "-ec", `mount -t tmpfs -o ro tmpfs "$1"; test ! -e "$1/bin/keelson"`, "sh", checkout)
	f.Must(err)
	f.Must(Install(f.Ctx, node, debs.Keelson))
	f.Must(cluster.Apply(f.Ctx, f.On(node, "cat /usr/share/keelson/node-rbac.yaml")))
	// The proxy half shares the node's identity, which only that manifest makes enough.
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Program: "/usr/bin/keelson", ProxyConfig: "clientConnection: {}"}))
	f.Must(node.WaitReady(f.Ctx))

	server := labtest.NewPod("server", node, labtest.Shell("app", "echo packaged >/tmp/index.html; httpd -h /tmp; "+labtest.Idle))
	server.Labels = map[string]string{"app": "server"}
	f.Start(server)
	ip, err := cluster.Kubectl(f.Ctx, "expose", "--namespace", f.NS, "pod/server", "--port=80", "-o", "jsonpath={.spec.clusterIP}")
	f.Must(err)
	client := labtest.NewPod("client", node, labtest.Shell("app", "until timeout 5 wget -qO- http://"+ip+" 2>/dev/null; do sleep 1; done"))
	client.Spec.RestartPolicy = v1.RestartPolicyNever
	f.AwaitEnd(f.Create(client).Name, v1.PodSucceeded)
	if log := f.Logs("client", v1.PodLogOptions{}); log != "packaged\n" {
		t.Errorf("the client logged %q", log)
	}

	for script, want := range map[string]string{
		"keelson pods":                    "server",
		"kubectl keelson completion bash": "complete -F",
		`bash -c '. /usr/share/bash-completion/completions/keelson; COMP_WORDS=(keelson wh) COMP_CWORD=1; _keelson; echo $COMPREPLY'`: "why",
	} {
		if got := f.On(node, script); !strings.Contains(got, want) {
			t.Errorf("%s printed %q, want %q in it", script, got, want)
		}
	}
}

// installKubelet installs a package with the files of upstream's.
const installKubelet = `set -e
cd /tmp
mkdir -p kubelet/DEBIAN kubelet/usr/bin kubelet/usr/lib/systemd/system
echo stock | tee kubelet/usr/bin/kubelet >kubelet/usr/lib/systemd/system/kubelet.service
printf 'Package: kubelet\nVersion: 1.34.3\nArchitecture: all\nMaintainer: none\nDescription: stand-in\n' >kubelet/DEBIAN/control
chmod 755 kubelet/DEBIAN
dpkg-deb --build kubelet kubelet.deb`

func TestOnlyTheSecondPackageTakesTheKubeletsPlace(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[1]
	f.On(node, installKubelet)
	f.Must(Install(f.Ctx, node, "/tmp/kubelet.deb"))
	f.Must(Install(f.Ctx, node, debs.Keelson))
	if err := Install(f.Ctx, node, debs.Kubelet); err == nil || !strings.Contains(err.Error(), "conflict") {
		t.Errorf("beside a kubelet package, installing keelson-kubelet gave %v, want a conflict", err)
	}
	if got := f.On(node, "cat /usr/bin/kubelet"); got != "stock" {
		t.Fatal("the kubelet was replaced")
	}

	f.On(node, "dpkg --remove kubelet")
	f.Must(Install(f.Ctx, node, debs.Kubelet))
	if got := f.On(node, "/usr/bin/kubelet --version"); !strings.HasPrefix(got, "Kubernetes v1.") || !strings.Contains(got, "+keelson") {
		t.Errorf("kubelet --version printed %q", got)
	}
	const active = `ls /var/lib/dpkg/info | grep -E 'inst$|rm$'; find /etc/systemd -name 'keelson*' -o -name 'kubelet*'; true`
	if got := f.On(node, active); got != "" {
		t.Errorf("the packages have scripts, or enabled a unit:\n%s", got)
	}
}
