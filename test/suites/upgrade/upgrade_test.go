// Package upgrade tests that a busy node goes from each released Keelson to this checkout's in place:
// no container restarts, no request fails, and all that the release stored opens. The same holds
// while the control plane goes through each release of Kubernetes.
//
// It needs root, bin/keelson and the repository's history. Each release gets a lab with a node for each mode.
package upgrade

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/programs"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

// releases lists the commits that users may be running. A release that stores something new adds a row.
func releases() []string {
	return []string{
		"d4cc13fd0cdb46d10e8e6e3438a1e756c6c412be",
	}
}

func modes() []string { return []string{"iptables", "nftables", "ebpf"} }

func TestMain(m *testing.M) {
	// The nodes mostly wait, so all can go at once on a small machine.
	if err := flag.Set("test.parallel", fmt.Sprint(len(modes()))); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func TestABusyNodeIsUpgradedInPlace(t *testing.T) {
	for _, commit := range releases() {
		t.Run(commit[:7], func(t *testing.T) {
			take(t, startLab(t, "", buildRelease(t, commit)),
				step{"the release runs pods", node.startPods},
				step{"and serves traffic", node.startTraffic},
				step{"it is replaced", node.replace},
				step{"nothing is disturbed", node.assertUndisturbed},
				step{"Services follow changes", node.changeServices},
				step{"pods follow changes and restart", node.changePods},
				step{"the release's images need no secret", node.useImageWithoutSecret},
				step{"the rules are those of a fresh node", node.assertFreshRules},
				step{"pods go without a trace", node.deletePods},
				step{"the release's offline copy boots", node.bootOffline},
			)
		})
	}
}

type step struct {
	name string
	take func(node)
}

// take reports whether all steps passed. Every node has rules for the others' Services, so they take each step together.
func take(t *testing.T, nodes []node, steps ...step) bool {
	for _, s := range steps {
		if !t.Run(s.name, func(t *testing.T) { together(t, nodes, s.take) }) {
			return false
		}
	}
	return true
}

func together(t *testing.T, nodes []node, take func(node)) {
	for _, n := range nodes {
		t.Run(n.mode, func(t *testing.T) {
			t.Parallel()
			fixture := *n.Fixture
			fixture.T, n.Fixture = t, &fixture
			n.Cleanup(func() {}) // describes a failure
			take(n)
		})
	}
}

// A node is one of the lab's, with a namespace of its own.
type node struct {
	*labtest.Fixture
	lab  *lab.Node
	mode string
	// externalIP is routed to this node.
	externalIP string
	*podsBefore
	*services
}

func agent(program, mode string) lab.Agent {
	return lab.Agent{
		Kind: lab.Keelson, Program: program, Flags: []string{"--offline-restart"},
		Config: "cpuManagerPolicy: static\nkubeReserved: {cpu: 100m}", ProxyConfig: "mode: " + mode,
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func buildRelease(t *testing.T, commit string) (program string) {
	_, err := labtest.Program()
	must(t, err)
	checkout, err := repo.Root()
	must(t, err)
	cache, err := lab.Setup(t.Context(), lab.Options{}, false)
	must(t, err)
	program, err = cache.Release(t.Context(), checkout, commit)
	if errors.Is(err, programs.ErrNoHistory) {
		t.Skip("not run:", err)
	}
	must(t, err)
	return program
}

// startLab starts a control plane of a version, which may be empty, a node with program for each mode, and the others.
func startLab(t *testing.T, version, program string, others ...lab.Agent) (nodes []node) {
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	options := lab.Options{Name: fmt.Sprint("upgrade-", os.Getpid()), Version: version}
	for _, mode := range modes() {
		options.Nodes = append(options.Nodes, agent(program, mode))
	}
	options.Nodes = append(options.Nodes, others...)
	cluster, err := lab.Up(ctx, options)
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Down()) })
	must(t, labtest.PushPeer(ctx, cluster))
	must(t, prepareHub(ctx, cluster))
	for i, mode := range modes() {
		// The lab goes as a whole, so no namespace needs to be removed.
		f := &labtest.Fixture{T: t, Ctx: ctx, Cluster: cluster, Client: cluster.Client, NS: mode, Pods: cluster.Client.CoreV1().Pods(mode), WaitTimeout: labtest.WaitTimeout}
		nodes = append(nodes, node{f, cluster.Nodes[i], mode, externalIP(i), &podsBefore{}, &services{}})
	}
	return nodes
}
