// Package cluster tests Keelson as its users meet it, on a real cluster of two nodes with CoreDNS.
//
// The tests need root and bin/keelson. They start a lab of their own, or use the
// running one that KEELSON_TEST_LAB names, which is quicker when debugging.
package cluster

import (
	"testing"

	"k8s.io/client-go/kubernetes"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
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
	agent := lab.Agent{Kind: lab.Keelson}
	labtest.Main(m, lab.Options{Name: "test", Nodes: []lab.Agent{agent, agent}, DNS: true, Gates: podGates}, func(c *lab.Cluster) (err error) {
		cluster, client, nodes, node1, node2 = c, c.Client, c.Nodes, c.Nodes[0], c.Nodes[1]
		keelson, err = labtest.Program()
		return err
	})
}

type fixture struct{ *labtest.Fixture }

// parallel begins a test that disturbs nothing outside its namespace.
func parallel(t *testing.T) *fixture {
	t.Parallel()
	return serial(t)
}

// serial begins a test that has the cluster to itself: go test holds the
// parallel ones back until all others have ended.
func serial(t *testing.T) *fixture { return &fixture{labtest.Begin(t, cluster)} }
