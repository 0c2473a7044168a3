// Package storage tests persistent volumes on a real cluster of two nodes, with the driver of package loop.
package storage

import (
	"context"
	"testing"

	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// Set once, before any test runs.
var (
	cluster      *lab.Cluster
	node1, node2 *lab.Node
	driver       *rig.Rig
)

func TestMain(m *testing.M) {
	agent := lab.Agent{Kind: lab.Keelson}
	labtest.Main(m, lab.Options{Name: "storage", Nodes: []lab.Agent{agent, agent}}, func(c *lab.Cluster) (err error) {
		cluster, node1, node2 = c, c.Nodes[0], c.Nodes[1]
		driver, err = rig.Start(context.Background(), c)
		return err
	})
}
