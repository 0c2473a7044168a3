package cni

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func awaitNotReady(f *labtest.Fixture, node *lab.Node, texts ...string) {
	f.Helper()
	f.Eventually("the node's condition to name the fault", func() error {
		object, err := f.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
		f.Must(err)
		return labtest.Want(slices.ContainsFunc(object.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeReady && c.Status == v1.ConditionFalse &&
				!slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(c.Message, text) })
		}), "want %q in %v", texts, object.Status.Conditions)
	})
}

func TestABrokenConfigurationIsNamedByTheNodeAndItsPods(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[0]
	usual, err := node.ReadFile(f.Ctx, labConfig)
	f.Must(err)
	replace(f, node, labConfig, "{\n  \"name\": \"lab\"\n  \"plugins\": []\n}\n")
	awaitNotReady(f, node, "NetworkReady=false", "cni plugin not initialized", labConfig+", line 3")
	pod := f.Create(labtest.NewPod("waiting", node, v1.Container{Name: "app", Image: lab.Pause}))
	f.AwaitEvent(pod.Name, "NetworkNotReady", labConfig+", line 3")

	// containerd looks for the plugins ahead of the first pod only from cniVersion 1.1.0 on.
	f.Must(node.WriteFile(f.Ctx, labConfig, `{"cniVersion": "1.1.0", "name": "lab", "plugins": [{"type": "absent"}]}`, 0o644))
	awaitNotReady(f, node, labConfig+`: the plugin binary "absent" is not in /usr/lib/cni`)

	f.Must(node.WriteFile(f.Ctx, labConfig, usual, 0o644))
	f.Await(pod.Name, "is Ready", labtest.IsReady)
	f.Eventually("the node to be Ready", func() error { return f.NodeIsReady(node) })
}
