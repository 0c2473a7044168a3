package pod

import (
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

func TestAStaticPodsSuccessorGetsItsMirrorOnceTheContainersHaveExited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, successor := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "1", Name: "p"}}, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "2", Name: "p"}}
		pool, manifests := NewPool(), &mirrored{}
		pool.ctx, pool.deps, pool.apiSynced, pool.static = t.Context(), &Dependencies{Manifests: manifests}, true, map[types.UID]*v1.Pod{"2": successor}
		w := &worker{static: true, deps: pool.deps, updates: updates{gone: true}}
		show := func(state rt.ContainerState) {
			w.setSnapshot(snapshot{pod: old, runtime: cri.Pod{Containers: []*cri.Container{{State: state}}}})
		}
		show(rt.ContainerState_CONTAINER_RUNNING)
		pool.workers["1"] = w
		pool.syncMirrorPodsOnStop(w)
		if pool.syncMirrorPods(); len(manifests.static) != 2 {
			t.Errorf("while the old pod runs, got %v; want both pods", manifests.static)
		}
		show(rt.ContainerState_CONTAINER_EXITED)
		if synctest.Wait(); len(manifests.static) != 1 || manifests.static[0] != successor {
			t.Errorf("after it has stopped, got %v; want its successor alone", manifests.static)
		}
	})
}
