package services

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/traffic"
)

func TestDeletingABackendThatExitsAtOnceFailsNoRequest(t *testing.T) {
	f := begin(t)
	stays, deleted := f.startBackends(stockNode)[0], f.startBackends(modeNodes()...)
	all := append([]*v1.Pod{stays}, deleted...)
	for _, pod := range all {
		_, err := f.Pods.Patch(f.Ctx, pod.Name, types.MergePatchType, []byte(`{"metadata": {"labels": {"app": "rolled"}}}`), metav1.PatchOptions{})
		f.Must(err)
	}
	s := f.create(service{}, map[string]string{"app": "rolled"})
	for _, node := range modeNodes() {
		f.awaitServed(s, node, all...)
	}
	l := f.startLoad(s, modeNodes(), traffic.Fresh)
	for _, pod := range deleted {
		f.Delete(pod.Name, 30)
		f.AwaitGone(pod.Name)
		l.assertUnbroken("after the deletion of " + pod.Name)
	}
}
