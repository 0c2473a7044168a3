package upgrade

import (
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/programs"
	"keelson/test/harness/labtest"
)

var everyRelease = flag.Bool("every-release", false, "build every release of Kubernetes that is served, and upgrade a control plane through them")

func TestBusyNodesFollowTheirControlPlane(t *testing.T) {
	if !*everyRelease {
		t.Skip("not run: it needs -every-release, which make test-releases gives")
	}
	program, err := labtest.Program()
	if err != nil {
		t.Fatal(err)
	}
	versions := programs.Versions()
	pin := versions[1]
	nodes := startLab(t, versions[0], program, lab.Agent{Kind: lab.Keelson, Flags: []string{"--kubernetes-release=" + pin[:strings.LastIndexByte(pin, '.')]}})
	cluster := nodes[0].Cluster
	pinned := nodes[0]
	pinned.lab = cluster.Nodes[len(nodes)]
	if !take(t, nodes, step{"they run pods", node.startPods}, step{"and serve traffic", node.startTraffic}) {
		return
	}
	pids := func() (all []int) {
		for _, n := range cluster.Nodes {
			all = append(all, n.PIDs()...)
		}
		return all
	}
	before := pids()
	for i, version := range versions {
		if i > 0 {
			pinned.Must(cluster.UpgradeControlPlane(pinned.Ctx, version))
		}
		if !take(t, nodes,
			step{"they report " + version, func(n node) { n.awaitVersion(version) }},
			step{"nothing is disturbed by " + version, node.assertUndisturbed},
			step{"they start pods under " + version, func(n node) { n.startAndExec(fmt.Sprint("under-", i)) }},
		) {
			return
		}
		pinned.awaitVersion(versions[min(i, 1)])
	}
	if after := pids(); !slices.Equal(before, after) {
		t.Errorf("Keelson's processes went from %v to %v", before, after)
	}
	take(t, nodes, step{"Services follow changes", node.changeServices}, step{"pods follow changes and restart", node.changePods},
		step{"a boot with no API server keeps the release", func(n node) { n.assertBootsAs(versions[len(versions)-1]) }})
}

// awaitVersion waits until the Node and both halves report a version.
func (n node) awaitVersion(version string) {
	n.Helper()
	patient := *n.Fixture
	patient.WaitTimeout += time.Minute // for the next look at the API server
	patient.Eventually(n.lab.Name+" to report "+version, func() error {
		object, err := n.Client.CoreV1().Nodes().Get(n.Ctx, n.lab.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if got := object.Status.NodeInfo.KubeletVersion; !strings.HasPrefix(got, "v"+version+"+keelson") {
			return fmt.Errorf("it reports %s", got)
		}
		return n.proxyReports(version)
	})
}

func (n node) proxyReports(version string) error {
	reply, err := n.lab.HTTP(nil).Get("http://127.0.0.1:10249/metrics")
	if err != nil {
		return err
	}
	defer func() { _ = reply.Body.Close() }()
	text, err := io.ReadAll(reply.Body)
	return labtest.Want(strings.Contains(string(text), `git_version="v`+version+"+keelson"), "the proxy half does not report it (error: %v)", err)
}

// startAndExec uses the API server's route to the node, which depends on the features that the node declares.
func (n node) startAndExec(name string) {
	n.running = append(n.running, n.Start(labtest.NewPod(name, n.lab, labtest.Shell("app", labtest.Idle))))
	if got := n.exec(name, "hostname"); got != name {
		n.Errorf("the host name of pod %s is %q", name, got)
	}
}

func (n node) assertBootsAs(version string) {
	n.rebootWithoutAPIServer(func() {})
	n.awaitAnswer(n.Cluster.Hub.Dial, n.nodePort, "staying")
	n.Eventually("the running daemon to report "+version, func() error { return n.proxyReports(version) })
	if got := n.On(n.lab, n.lab.Agent().Program+" --version"); !strings.HasPrefix(got, "Kubernetes v"+version+"+keelson") {
		n.Errorf("--version prints %q", got)
	}
}
