// Package cluster tests Keelson as its users meet it, on a real cluster of two nodes with CoreDNS.
//
// The tests need root and bin/keelson. They start a lab of their own, or use the
// running one that KEELSON_TEST_LAB names, which is quicker when debugging.
package cluster

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/kubernetes"

	"keelson/test/lab"
	"keelson/test/lab/sandbox"
)

// Set once, before any test runs.
var (
	cluster      *lab.Cluster
	client       *kubernetes.Clientset
	nodes        []*lab.Node
	node1, node2 *lab.Node
	// keelson is the program's path, on the nodes too.
	keelson string
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so more of them than there are cores can run at once.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	flag.Parse()
	if flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	}
	if err := runInCluster(m); err != nil {
		fmt.Fprintln(os.Stderr, "cluster tests:", err)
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
	if name := os.Getenv("KEELSON_TEST_LAB"); name != "" {
		if cluster, err = lab.Attach(name); err != nil {
			return err
		}
		if len(cluster.Nodes) != 2 {
			return fmt.Errorf("lab %q has %d nodes, want 2", name, len(cluster.Nodes))
		}
	} else {
		agent := lab.Agent{Kind: lab.Keelson}
		cluster, err = lab.Up(context.Background(), lab.Options{Name: fmt.Sprint("test-", os.Getpid()), Nodes: []lab.Agent{agent, agent}, DNS: true})
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, cluster.Down()) }()
	}
	client, nodes, node1, node2 = cluster.Client, cluster.Nodes, cluster.Nodes[0], cluster.Nodes[1]
	if m.Run() == 0 {
		return nil
	}
	logs, err := os.MkdirTemp("", "keelson-test-logs-")
	if err != nil {
		return err
	}
	return errors.Join(fmt.Errorf("some failed; the cluster's logs are in %s", logs), cluster.SaveLogs(logs))
}
