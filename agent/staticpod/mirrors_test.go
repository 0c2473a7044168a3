package staticpod

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/podspec"
)

// fakeAPI holds at most one mirror pod, and reports each change as a watch would.
type fakeAPI struct {
	mu      sync.Mutex
	mirrors *Mirrors
	static  []*v1.Pod
	stored  []*v1.Pod
	created int
	down    bool
}

func (a *fakeAPI) change(do func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	do()
	a.mirrors.Set(a.static, a.stored)
}

func (a *fakeAPI) Create(_ context.Context, pod *v1.Pod, _ metav1.CreateOptions) (*v1.Pod, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.down || len(a.stored) > 0 {
		return nil, errors.New("refused")
	}
	a.created++
	pod.UID = types.UID(fmt.Sprint("mirror", a.created))
	a.stored = []*v1.Pod{pod}
	a.mirrors.Set(a.static, a.stored)
	return pod, nil
}

func (a *fakeAPI) Delete(_ context.Context, _ string, o metav1.DeleteOptions) error {
	a.change(func() {
		if len(a.stored) > 0 && a.stored[0].UID == *o.Preconditions.UID && *o.GracePeriodSeconds == 0 {
			a.stored = nil
		}
	})
	return nil
}

func TestMirrorFollowsItsStaticPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node1", UID: "node-uid"}}
		api := &fakeAPI{mirrors: NewMirrors(nil, func() *v1.Node { return node })}
		api.mirrors.pods = func(string) podWriter { return api }
		go func() { _ = api.mirrors.Run(t.Context()) }()
		first := newPod(mustParse(t, web)[0], "first", time.Now())
		second := newPod(mustParse(t, web)[0], "second", time.Now().Add(time.Second))
		for _, step := range []struct {
			name string
			do   func()
			want string
		}{
			{"API down", func() { api.static, api.down = []*v1.Pod{first}, true }, ""},
			{"API back", func() { api.down = false }, "mirror1 of first"},
			{"deleted by a user", func() { api.stored[0].DeletionTimestamp = new(metav1.Now()) }, "mirror2 of first"},
			{"old pod still stopping", func() { api.static = []*v1.Pod{first, second} }, "mirror2 of first"},
			{"old pod gone", func() { api.static = []*v1.Pod{second} }, "mirror3 of second"},
			{"removed by force", func() { api.static, api.stored = []*v1.Pod{first, second}, nil }, "mirror4 of second"},
			{"manifest gone", func() { api.static = nil }, ""},
		} {
			api.change(step.do)
			time.Sleep(time.Minute)
			synctest.Wait()
			got := ""
			for _, mirror := range api.stored {
				got = fmt.Sprintf("%s of %s", mirror.UID, mirror.Annotations[podspec.MirrorAnnotation])
				if !metav1.IsControlledBy(mirror, node) {
					t.Errorf("%s: owners %v", step.name, mirror.OwnerReferences)
				}
			}
			if got != step.want {
				t.Fatalf("%s: got %q, want %q", step.name, got, step.want)
			}
		}
		if podspec.IsMirror(first) {
			t.Error("the static pod was modified")
		}
	})
}
