// Package cni tests what Keelson does for CNI plugins, and its own pod network. The tests
// change the nodes' CNI configuration, so they run one at a time.
package cni

import (
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const labConfig = "/etc/cni/net.d/10-lab.conflist"

var cluster *lab.Cluster

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "cni", Nodes: []lab.Agent{{Kind: lab.Keelson}, {Kind: lab.Keelson}}}, func(c *lab.Cluster) error {
		cluster = c
		return nil
	})
}

// replace gives a node's file another text, or removes it for "", until the test ends.
func replace(f *labtest.Fixture, node *lab.Node, path, text string) {
	f.Helper()
	usual, err := node.ReadFile(f.Ctx, path)
	f.Must(err)
	f.Cleanup(func() { f.Must(node.WriteFile(f.Ctx, path, usual, 0o644)) })
	if text == "" {
		f.On(node, "rm "+path)
	} else {
		f.Must(node.WriteFile(f.Ctx, path, text, 0o644))
	}
}
