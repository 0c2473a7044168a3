package offline

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"keelson/internal/kube"
)

// A machine has a disk that lasts, and an API server that lists some pods or is down.
type machine struct {
	*testing.T
	dir, marker string

	mu     sync.Mutex
	listed []string
}

func (m *machine) serve(pods ...string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listed = pods
}

func (m *machine) List(context.Context, metav1.ListOptions) (*v1.PodList, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.listed == nil {
		return nil, errors.New("no route to host")
	}
	list := &v1.PodList{}
	for _, name := range m.listed {
		list.Items = append(list.Items, v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: "1"}})
	}
	return list, nil
}

func (m *machine) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return watch.NewFake(), nil
}

func (m *machine) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

// run is one run of the agent. It calls during once the grace has passed.
func (m *machine) run(settled chan struct{}, during func(*Store, *kube.Cache[*v1.Pod])) {
	store, err := New(m.dir, m.marker)
	m.must(err)
	cache := kube.NewCache(m, kube.CacheOptions[*v1.Pod]{OfflineStore: store.Open("pods")})
	ctx, stop := context.WithCancel(m.Context())
	var parts sync.WaitGroup
	defer parts.Wait()
	defer stop()
	parts.Go(func() { _ = store.Run(ctx, settled) })
	parts.Go(func() { _ = cache.Run(ctx) })
	time.Sleep(2 * grace)
	during(store, cache)
}

func (m *machine) wantPods(cache *kube.Cache[*v1.Pod], want string) {
	m.Helper()
	var names []string
	for _, pod := range cache.List() {
		names = append(names, pod.Name)
	}
	slices.Sort(names)
	got := strings.Join(names, " ")
	select {
	case <-cache.Synced():
	default:
		got += "unknown"
	}
	if got != want {
		m.Errorf("the pods are %q, want %q", got, want)
	}
}

func (m *machine) wantFiles(want ...string) {
	m.Helper()
	entries, err := os.ReadDir(m.dir)
	m.must(err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, want) {
		m.Errorf("the folder has %q, want %q", got, want)
	}
}

// afterFirstRun tests a machine that has kept pods a and b and a Secret, and whose API server has gone since.
func afterFirstRun(t *testing.T, test func(*machine)) {
	synctest.Test(t, func(t *testing.T) {
		m := &machine{T: t, dir: filepath.Join(t.TempDir(), "kept"), marker: filepath.Join(t.TempDir(), "online")}
		m.serve("a", "b")
		m.run(nil, func(store *Store, _ *kube.Cache[*v1.Pod]) { store.Open("secret/shop/db").Retain(nil) })
		m.serve()
		test(m)
	})
}

func TestARebootUsesTheCopyUntilTheServerAnswers(t *testing.T) {
	afterFirstRun(t, func(m *machine) {
		m.must(os.Remove(m.marker))
		m.run(nil, func(store *Store, cache *kube.Cache[*v1.Pod]) {
			m.wantPods(cache, "a b")
			m.serve("b", "c")
			<-cache.Listed()
			m.wantPods(cache, "b c")
			if store.Offline() {
				m.Error("the node is still offline")
			}
		})
		m.serve()
		m.must(os.Remove(m.marker))
		m.run(nil, func(_ *Store, cache *kube.Cache[*v1.Pod]) { m.wantPods(cache, "b c") })
	})
}

func TestARestartInTheSameBootDoesNotUseTheCopy(t *testing.T) {
	afterFirstRun(t, func(m *machine) {
		m.run(nil, func(_ *Store, cache *kube.Cache[*v1.Pod]) { m.wantPods(cache, "unknown") })
	})
}

func TestADamagedFileIsSetAsideAndIsNotAnEmptyList(t *testing.T) {
	afterFirstRun(t, func(m *machine) {
		m.must(errors.Join(os.Remove(m.marker), os.Truncate(filepath.Join(m.dir, "pods"), 100)))
		m.run(nil, func(_ *Store, cache *kube.Cache[*v1.Pod]) { m.wantPods(cache, "unknown") })
		m.wantFiles("pods.corrupt", fileName("secret/shop/db"))
	})
}

func TestWhatNoPodOpensIsRemovedAndTheRestIsNotRewritten(t *testing.T) {
	afterFirstRun(t, func(m *machine) {
		before, err := os.Stat(filepath.Join(m.dir, "pods"))
		m.must(err)
		m.serve("a", "b")
		settled := make(chan struct{})
		m.run(settled, func(*Store, *kube.Cache[*v1.Pod]) {
			time.Sleep(2 * orphanDelay)
			m.wantFiles("pods", fileName("secret/shop/db"))
			close(settled)
			time.Sleep(2 * orphanDelay)
			m.wantFiles("pods")
		})
		after, err := os.Stat(filepath.Join(m.dir, "pods"))
		m.must(err)
		if !os.SameFile(before, after) || after.Mode() != 0o600 {
			m.Errorf("the file was rewritten, or its mode %v is not for root alone", after.Mode())
		}
	})
}
