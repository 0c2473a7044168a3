// Package services tests the proxy half as operators meet it: through faults, restarts and
// changes of mode, with real pods and real traffic.
//
// The tests need root and bin/keelson, and start a lab of their own. It has one Keelson node for
// each mode, a node with a stock kubelet and no proxy, and a node that no agent has run on.
// Tests run one at a time, and a test's modes side by side.
package services

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"keelson/test/lab"
	"keelson/test/lab/registry"
	"keelson/test/lab/sandbox"
)

const peerImage = "services/peer:test"

// Set once, before any test runs.
var (
	cluster              *lab.Cluster
	stockNode, spareNode *lab.Node
	// keelson is the program's path, on the nodes too.
	keelson string
)

func modes() []string { return []string{"iptables", "nftables", "ebpf"} }

// modeNodes returns the nodes that run modes(), in the same order.
func modeNodes() []*lab.Node { return cluster.Nodes[:len(modes())] }

func agentIn(mode string) lab.Agent {
	return lab.Agent{Kind: lab.Keelson, ProxyConfig: "mode: " + mode}
}

func TestMain(m *testing.M) {
	// These tests mostly wait, so all modes can run at once on any machine.
	if err := flag.Set("test.parallel", fmt.Sprint(len(modes()))); err != nil {
		panic(err)
	}
	flag.Parse()
	if flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	}
	if err := runInCluster(m); err != nil {
		fmt.Fprintln(os.Stderr, "Service tests:", err)
		os.Exit(1)
	}
}

func runInCluster(m *testing.M) (err error) {
	checkout, err := lab.Checkout()
	if err := errors.Join(err, sandbox.Check()); err != nil {
		return err
	}
	keelson = filepath.Join(checkout, "bin/keelson")
	if _, err := os.Stat(keelson); err != nil {
		return fmt.Errorf("run \"make build\" first: %w", err)
	}
	var agents []lab.Agent
	for _, mode := range modes() {
		agents = append(agents, agentIn(mode))
	}
	agents = append(agents, lab.Agent{Kind: lab.Stock, NoProxy: true}, lab.Agent{})
	if cluster, err = lab.Up(context.Background(), lab.Options{Name: fmt.Sprint("services-", os.Getpid()), Nodes: agents}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Down()) }()
	stockNode, spareNode = cluster.Nodes[len(agents)-2], cluster.Nodes[len(agents)-1]
	if err := pushPeer(); err != nil {
		return err
	}
	if m.Run() == 0 {
		return nil
	}
	logs, err := os.MkdirTemp("", "keelson-test-logs-")
	if err != nil {
		return err
	}
	return errors.Join(fmt.Errorf("some failed; the cluster's logs are in %s", logs), cluster.SaveLogs(logs))
}

func pushPeer() error {
	program := filepath.Join(cluster.Dir, "peer")
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, "./peer")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build the pods' program: %w: %s", err, out)
	}
	_, err := cluster.PushImage(peerImage, registry.Config{Entrypoint: []string{"/peer"}}, registry.Layer{"peer": {Source: program, Mode: 0o755}})
	return err
}
