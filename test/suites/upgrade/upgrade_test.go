// Package upgrade tests that a busy node goes from each released Keelson to this checkout's in place:
// no container restarts, no request fails, and all that the release stored opens.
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
			nodes := startLab(t, commit)
			// Every node has rules for the others' Services, so they take each step together.
			for _, step := range []struct {
				name string
				take func(node)
			}{
				{"the release runs pods", node.startPods},
				{"and serves traffic", node.startTraffic},
				{"it is replaced", node.replace},
				{"nothing is disturbed", node.assertUndisturbed},
				{"Services follow changes", node.changeServices},
				{"pods follow changes and restart", node.changePods},
				{"the rules are those of a fresh node", node.assertFreshRules},
				{"pods go without a trace", node.deletePods},
				{"the release's offline copy boots", node.bootOffline},
			} {
				if !t.Run(step.name, func(t *testing.T) { together(t, nodes, step.take) }) {
					return
				}
			}
		})
	}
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

func startLab(t *testing.T, commit string) (nodes []node) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	options := lab.Options{Name: fmt.Sprint("upgrade-", os.Getpid())}
	_, err := labtest.Program()
	must(err)
	checkout, err := repo.Root()
	must(err)
	cache, err := lab.Setup(ctx, options, false)
	must(err)
	released, err := cache.Release(ctx, checkout, commit)
	if errors.Is(err, programs.ErrNoHistory) {
		t.Skip("not run:", err)
	}
	must(err)
	for _, mode := range modes() {
		options.Nodes = append(options.Nodes, agent(released, mode))
	}
	cluster, err := lab.Up(ctx, options)
	must(err)
	t.Cleanup(func() { must(cluster.Down()) })
	must(labtest.PushPeer(ctx, cluster))
	must(prepareHub(ctx, cluster))
	for i, mode := range modes() {
		// The lab goes as a whole, so no namespace needs to be removed.
		f := &labtest.Fixture{T: t, Ctx: ctx, Cluster: cluster, Client: cluster.Client, NS: mode, Pods: cluster.Client.CoreV1().Pods(mode), WaitTimeout: labtest.WaitTimeout}
		nodes = append(nodes, node{f, cluster.Nodes[i], mode, externalIP(i), &podsBefore{}, &services{}})
	}
	return nodes
}
