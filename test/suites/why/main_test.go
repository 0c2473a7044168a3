// Package why stages failures on a real cluster, and checks that `keelson why` names each one's cause.
package why

import (
	"fmt"
	"strings"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	// Faults of one pod are staged on node1, side by side, and those of a whole node on node2.
	node1, node2 *lab.Node
	keelson      string
)

func TestMain(m *testing.M) {
	agent := lab.Agent{Kind: lab.Keelson, Config: "evictionPressureTransitionPeriod: 1s"}
	labtest.Main(m, lab.Options{Name: "why", Nodes: []lab.Agent{agent, agent}}, func(c *lab.Cluster) (err error) {
		cluster, node1, node2 = c, c.Nodes[0], c.Nodes[1]
		keelson, err = labtest.Program()
		return err
	})
}

type fixture struct{ *labtest.Fixture }

func serial(t *testing.T) *fixture { return &fixture{labtest.Begin(t, cluster)} }

func parallel(t *testing.T) *fixture {
	t.Parallel()
	return serial(t)
}

func (f *fixture) apply(manifest string) {
	f.Helper()
	f.Must(cluster.Apply(f.Ctx, manifest, "-n", f.NS))
}

// pod creates the pod web from fields of its spec. APP stands for an idle container's fields, and IMAGE for its image.
func (f *fixture) pod(node *lab.Node, spec string) {
	f.Helper()
	f.namedPod("web", node, spec)
}

func (f *fixture) namedPod(name string, node *lab.Node, spec string) {
	f.Helper()
	spec = strings.NewReplacer("APP", fmt.Sprintf("name: app, image: %s, command: [sh, -c, %q]", lab.Busybox, labtest.Idle), "IMAGE", lab.Busybox).Replace(spec)
	f.apply(fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {app: %[1]s}}, spec: {nodeName: %s, %s}}", name, node.Name, spec))
}

// says waits until the verdict, the cause and the remedy, which are the first three lines, hold all the phrases.
func (f *fixture) says(node *lab.Node, target string, phrases ...string) (whole string) {
	f.Helper()
	f.Eventually(fmt.Sprintf("`why %s` to name the cause", target), func() (err error) {
		if whole, err = node.Run(f.Ctx, keelson, "why", "-n", f.NS, target); err != nil {
			return err
		}
		lines := strings.SplitN(whole+"\n\n\n", "\n", 4)
		for _, phrase := range phrases {
			if !strings.Contains(strings.Join(lines[:3], "\n"), phrase) {
				return fmt.Errorf("the first lines lack %q:\n%s", phrase, whole)
			}
		}
		return nil
	})
	f.Log("\n" + whole)
	return whole
}
