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
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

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
	var agents []lab.Agent
	for _, mode := range modes() {
		agents = append(agents, agentIn(mode))
	}
	agents = append(agents, lab.Agent{Kind: lab.Stock, NoProxy: true}, lab.Agent{})
	labtest.Main(m, lab.Options{Name: "services", Nodes: agents}, func(c *lab.Cluster) (err error) {
		cluster, stockNode, spareNode = c, c.Nodes[len(agents)-2], c.Nodes[len(agents)-1]
		keelson, err = labtest.Program()
		return errors.Join(err, labtest.PushPeer(context.Background(), c))
	})
}
