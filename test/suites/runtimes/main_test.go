// Package runtimes tests what differs between container runtimes and their handlers, on the one that $RUNTIME names.
package runtimes

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	// node runs Keelson.
	node, stock *lab.Node
	keelson     string
)

func TestMain(m *testing.M) {
	options := lab.Options{Name: "runtimes", Nodes: []lab.Agent{{Kind: lab.Keelson}, {Kind: lab.Stock}}, Handlers: true}
	labtest.Main(m, options, func(c *lab.Cluster) (err error) {
		cluster, node, stock = c, c.Nodes[0], c.Nodes[1]
		keelson, err = labtest.Program()
		return err
	})
}

type fixture struct{ *labtest.Fixture }

func begin(t *testing.T) fixture {
	f := fixture{labtest.Begin(t, cluster)}
	f.WaitTimeout = 2 * labtest.WaitTimeout
	return f
}

func (f fixture) get(on *lab.Node, route string) ([]byte, error) {
	return f.Client.CoreV1().RESTClient().Get().RequestURI("/api/v1/nodes/" + on.Name + "/proxy/" + route).DoRaw(f.Ctx)
}

// says waits until a command of Keelson's prints all the phrases, whatever its exit code.
func (f fixture) says(args []string, phrases ...string) {
	f.Helper()
	f.Eventually(fmt.Sprint("keelson ", args), func() error {
		out, err := node.Run(f.Ctx, append([]string{keelson}, args...)...)
		for _, phrase := range phrases {
			if !strings.Contains(out, phrase) {
				return labtest.Want(false, "it lacks %q (error: %v):\n%s", phrase, err, out)
			}
		}
		return nil
	})
}

func idlePod(name string, on *lab.Node, image string) *v1.Pod {
	app := labtest.Shell("app", labtest.Idle)
	app.Image = image
	return labtest.NewPod(name, on, app)
}
