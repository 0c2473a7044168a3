package cluster

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// distant puts the API server further from a node than any other writer is, until the test ends.
func (f *fixture) distant(node *lab.Node) {
	f.Must(node.Delay(f.Ctx, 300*time.Millisecond))
	f.Cleanup(func() { f.Must(node.Delay(f.Ctx, 0)) })
}

// keepAnnotating changes an annotation of an object many times in each round trip of a distant node.
func (f *fixture) keepAnnotating(path string) {
	ctx, stop := context.WithCancel(f.Ctx)
	var editing sync.WaitGroup
	editing.Go(func() {
		for n := 0; ctx.Err() == nil; n++ {
			// The object may be gone by now.
			client.CoreV1().RESTClient().Patch(types.MergePatchType).AbsPath(path).
				Body(fmt.Appendf(nil, `{"metadata": {"annotations": {"example.com/edits": "%d"}}}`, n)).Do(ctx)
			time.Sleep(30 * time.Millisecond)
		}
	})
	f.Cleanup(func() { stop(); editing.Wait() })
}

func TestABusyControllerStarvesNoStatusOfAPod(t *testing.T) {
	f := serial(t)
	app := labtest.Shell("app", labtest.Idle)
	app.ReadinessProbe = labtest.ExecProbe("test ! -e /tmp/unwell")
	pod := f.Create(labtest.NewPod("web", node1, app))
	f.distant(node1)
	f.keepAnnotating("/api/v1/namespaces/" + f.NS + "/pods/web")
	_, err := f.Pods.Patch(f.Ctx, "web", types.StrategicMergePatchType,
		[]byte(`{"status": {"conditions": [{"type": "example.com/theirs", "status": "True"}]}}`), metav1.PatchOptions{}, "status")
	f.Must(err)
	f.Await("web", "is Ready", labtest.IsReady)

	_, err = f.Exec(pod, "touch /tmp/unwell")
	f.Must(err)
	pod = f.Await("web", "is not Ready", func(p *v1.Pod) bool { return !labtest.IsReady(p) })
	f.Must(labtest.Want(labtest.HasCondition(pod, "example.com/theirs") && pod.Annotations["example.com/edits"] != "", "another writer's fields are lost: %v", pod))
	f.Delete("web", 5)
	f.AwaitGone("web")
}

func TestABusyControllerStarvesNeitherTheNodeNorItsLease(t *testing.T) {
	f := serial(t)
	f.distant(node1)
	f.keepAnnotating("/api/v1/nodes/" + node1.Name)
	f.keepAnnotating("/apis/coordination.k8s.io/v1/namespaces/" + v1.NamespaceNodeLease + "/leases/" + node1.Name)
	began, nodes := time.Now(), client.CoreV1().Nodes()
	condition := func(change string) {
		_, err := nodes.PatchStatus(f.Ctx, node1.Name, fmt.Appendf(nil, `{"status": {"conditions": [%s]}}`, change))
		f.Must(err)
	}
	f.Cleanup(func() { condition(`{"type": "Theirs", "$patch": "delete"}`) })
	condition(`{"type": "Theirs", "status": "True"}, {"type": "PIDPressure", "status": "Unknown"}`)
	f.Eventually("the node to correct its condition and keep the other's", func() error {
		node, err := nodes.Get(f.Ctx, node1.Name, metav1.GetOptions{})
		f.Must(err)
		has := func(kind v1.NodeConditionType, status v1.ConditionStatus) bool {
			return slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == kind && c.Status == status })
		}
		return labtest.Want(has(v1.NodePIDPressure, v1.ConditionFalse) && has("Theirs", v1.ConditionTrue), "it has %v", node.Status.Conditions)
	})
	f.Eventually("the lease to be renewed", func() error {
		lease, err := client.CoordinationV1().Leases(v1.NamespaceNodeLease).Get(f.Ctx, node1.Name, metav1.GetOptions{})
		f.Must(err)
		return labtest.Want(lease.Spec.RenewTime.After(began), "it dates from %v", lease.Spec.RenewTime)
	})
}
