package dist

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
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

// outsideTheCheckout starts a test on a node that has no Keelson, and cannot see the checkout. When the test ends, the
// agent is stopped and the script remove is run.
func outsideTheCheckout(t *testing.T, remove string) (*labtest.Fixture, *lab.Node) {
	node := cluster.Nodes[0]
	t.Cleanup(func() { // after the fixture's, whose pods need the agent to end them
		stopped := node.Stop(context.Background())
		_, removed := node.Run(context.Background(), "sh", "-ec", remove)
		if err := errors.Join(stopped, removed); err != nil {
			t.Error(err)
		}
	})
	f := labtest.Begin(t, cluster)
	checkout, err := repo.Root()
	f.Must(errors.Join(err, node.OwnUsr(f.Ctx)))
	_, err = node.Run(f.Ctx, "sh", "-ec", `mount -t tmpfs -o ro tmpfs "$1"; test ! -e "$1/bin/keelson"; test ! -e /usr/bin/keelson`, "sh", checkout)
	f.Must(err)
	return f, node
}

// assertServes checks that /usr/bin/keelson runs pods and a Service, with the RBAC manifest in a folder of the node.
func assertServes(f *labtest.Fixture, node *lab.Node, manifests string) {
	f.Helper()
	f.Must(cluster.Apply(f.Ctx, f.On(node, "cat "+manifests+"/node-rbac.yaml")))
	// The proxy half shares the node's identity, which only that manifest makes enough.
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Program: "/usr/bin/keelson", ProxyConfig: "clientConnection: {}"}))
	f.Must(node.WaitReady(f.Ctx))

	server := labtest.NewPod("server", node, labtest.Shell("app", "echo installed >/tmp/index.html; httpd -h /tmp; "+labtest.Idle))
	server.Labels = map[string]string{"app": "server"}
	f.Start(server)
	ip := f.Kubectl("expose", "pod/server", "--port=80", "-o", "jsonpath={.spec.clusterIP}")
	client := labtest.NewPod("client", node, labtest.Shell("app", "until timeout 5 wget -qO- http://"+ip+" 2>/dev/null; do sleep 1; done"))
	client.Spec.RestartPolicy = v1.RestartPolicyNever
	f.AwaitEnd(f.Create(client).Name, v1.PodSucceeded)
	if log := f.Logs("client", v1.PodLogOptions{}); log != "installed\n" {
		f.Errorf("the client logged %q", log)
	}
}

func assertPackagedCommandsWork(f *labtest.Fixture, node *lab.Node) {
	f.Helper()
	for script, want := range map[string]string{
		"keelson pods":                    "server",
		"kubectl keelson completion bash": "complete -F",
		`bash -c '. /usr/share/bash-completion/completions/keelson; COMP_WORDS=(keelson wh) COMP_CWORD=1; _keelson; echo $COMPREPLY'`: "why",
	} {
		if got := f.On(node, script); !strings.Contains(got, want) {
			f.Errorf("%s printed %q, want %q in it", script, got, want)
		}
	}
}

func TestTheDebAloneRunsPodsAndServices(t *testing.T) {
	f, node := outsideTheCheckout(t, "dpkg --remove keelson; test ! -e /usr/bin/keelson")
	f.Must(Install(f.Ctx, node, debs.Keelson))
	assertServes(f, node, "/usr/share/keelson")
	assertPackagedCommandsWork(f, node)
}

func TestTheRPMAloneRunsPodsAndServices(t *testing.T) {
	const rpm = "rpm --dbpath /var/lib/rpm "
	f, node := outsideTheCheckout(t, rpm+"--erase keelson-kubelet keelson; test ! -e /usr/bin/keelson")
	tools, err := cluster.Cache.Unpack(f.Ctx, "bookworm", "rpm", "rpm-common", "librpm9", "librpmio9", "librpmbuild9", "librpmsign9",
		"libfsverity0", "liblua5.3-0", "libpopt0", "libsqlite3-0")
	f.Must(err)
	_, err = node.Run(f.Ctx, "cp", "--archive", "--no-clobber", tools+"/usr/.", "/usr")
	f.Must(err)
	keelson, kubelet, err := pack(f.Ctx, cluster, "rpm")
	f.Must(err)
	f.On(node, rpm+"--install "+keelson+" "+kubelet)
	assertServes(f, node, "/usr/share/keelson")
	assertPackagedCommandsWork(f, node)
	if got := f.On(node, "/usr/bin/kubelet --version"); !strings.Contains(got, "+keelson") {
		t.Errorf("kubelet --version printed %q", got)
	}
	if got := f.On(node, rpm+"--verify keelson keelson-kubelet && "+rpm+"--query --scripts keelson keelson-kubelet"); got != "" {
		t.Errorf("the packages' files have changed, or they have scripts:\n%s", got)
	}
}

// This builds the last commit, with the commands in the manual. The node has no network, so Go uses the host's caches.
func TestABuildFromACloneRunsPodsAndServices(t *testing.T) {
	f, node := outsideTheCheckout(t, "rm /usr/bin/keelson")
	checkout, err := repo.Root()
	f.Must(err)
	manual, err := os.ReadFile(checkout + "/docs/install.md")
	f.Must(err)
	commands := regexp.MustCompile("(?s)```sh\n(git clone .*?)```").FindSubmatch(manual)
	f.Must(labtest.Want(commands != nil, "docs/install.md does not say how to build from a clone"))

	served := filepath.Join(cluster.Dir, "git")
	if out, err := exec.CommandContext(f.Ctx, "git", "clone", "--bare", "--single-branch", "--no-local", checkout, served+"/keelson.git").CombinedOutput(); err != nil {
		t.Fatalf("copy the repository: %v: %s", err, out)
	}
	const url = "git://127.0.0.1/keelson.git"
	f.Must(node.StartDaemon(f.Ctx, "git", "git", "daemon", "--listen=127.0.0.1", "--export-all", "--base-path="+served))
	f.Cleanup(func() { f.Must(node.StopDaemon(f.Ctx, "git", syscall.SIGKILL)) })
	f.Eventually("the git daemon", func() error {
		_, err := node.Run(f.Ctx, "git", "ls-remote", url)
		return err
	})

	folders, err := exec.CommandContext(f.Ctx, "go", "env", "GOROOT", "GOCACHE", "GOMODCACHE").Output()
	f.Must(err)
	const prelude = `export URL=$1 PATH=$2/bin:$PATH GOCACHE=$3 GOMODCACHE=$4; cd /mnt; `
	_, err = node.Run(f.Ctx, append([]string{"sh", "-ec", prelude + string(commands[1]), "sh", url}, labtest.Lines(string(folders))...)...)
	f.Must(err)
	assertServes(f, node, "/mnt/keelson/deploy")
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
