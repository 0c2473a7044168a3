package kube

import (
	"context"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// restartingServer serves one pod. Like the API server, it watches from no version before its
// last start, and takes a list with a version and a limit to ask for exactly that version.
type restartingServer struct {
	version atomic.Int64
	watch   atomic.Pointer[watch.RaceFreeFakeWatcher]
}

func (s *restartingServer) List(_ context.Context, o metav1.ListOptions) (*v1.PodList, error) {
	version := strconv.FormatInt(s.version.Load(), 10)
	if o.Limit > 0 && o.ResourceVersion != "" && o.ResourceVersion != "0" {
		version = o.ResourceVersion
	}
	return &v1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: version}, Items: []v1.Pod{{ObjectMeta: metav1.ObjectMeta{Name: "web", ResourceVersion: version}}}}, nil
}

func (s *restartingServer) Watch(_ context.Context, o metav1.ListOptions) (watch.Interface, error) {
	w := watch.NewRaceFreeFake()
	if o.ResourceVersion != strconv.FormatInt(s.version.Load(), 10) {
		w.Error(&apierrors.NewResourceExpired("too old resource version").ErrStatus)
	}
	s.watch.Store(w)
	return w, nil
}

func TestACacheCatchesUpAfterTheServerRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &restartingServer{}
		server.version.Store(7)
		pods := NewCache(server, CacheOptions[*v1.Pod]{})
		go func() { _ = pods.Run(t.Context()) }()
		time.Sleep(time.Minute)

		server.version.Store(9)
		server.watch.Load().Stop()
		time.Sleep(5 * time.Second)
		if pod, _ := pods.Get("", "web"); pod.ResourceVersion != "9" {
			t.Errorf("the cache has version %s, want 9", pod.ResourceVersion)
		}
	})
}

func TestACacheWithVersionsOnlyKeepsNothingAndMissesNoChange(t *testing.T) {
	pod := func(name, version string) any {
		return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, ResourceVersion: version}}
	}
	var changes []string
	store := reflectorStore[*v1.Pod]{NewCache(&restartingServer{}, CacheOptions[*v1.Pod]{VersionsOnly: true, OnChange: func(before, after *v1.Pod) {
		if after == nil {
			changes = append(changes, "-"+before.Namespace+"/"+before.Name)
		} else {
			changes = append(changes, after.Name+after.ResourceVersion)
		}
	}, OnList: func(applying bool) { changes = append(changes, map[bool]string{true: "(", false: ")"}[applying]) }})}
	_ = store.Replace([]any{pod("a", "1"), pod("b", "1"), pod("c", "1")}, "")
	_ = store.Replace([]any{pod("a", "1"), pod("b", "2")}, "")
	_ = store.Delete(pod("a", "3"))
	if got := strings.Join(changes, " "); got != "( a1 b1 c1 ) ( -shop/c b2 ) -shop/a" || len(store.List()) > 0 {
		t.Errorf("got the changes %q, and kept %d", got, len(store.List()))
	}
}
