package policy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	apiwatch "k8s.io/apimachinery/pkg/watch"

	"keelson/internal/kube"
	"keelson/internal/networkpolicy"
	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/network/pod/policy/compiler"
)

// TestMain removes client-go's pause between errors, which starts from the real clock.
func TestMain(m *testing.M) {
	utilruntime.ErrorHandlers = nil
	m.Run()
}

// A fakeSource serves one list, or fails.
type fakeSource[L runtime.Object] struct {
	mu      sync.Mutex
	list    L
	err     error
	watcher *apiwatch.RaceFreeFakeWatcher
}

func (s *fakeSource[L]) List(context.Context, metav1.ListOptions) (L, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.list.DeepCopyObject().(L), s.err
}

func (s *fakeSource[L]) Watch(context.Context, metav1.ListOptions) (apiwatch.Interface, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return nil, s.err
	}
	s.watcher = apiwatch.NewRaceFreeFake()
	return s.watcher, nil
}

func (s *fakeSource[L]) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err = err; s.watcher != nil {
		s.watcher.Stop()
	}
}

func (s *fakeSource[L]) watched() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.watcher != nil && !s.watcher.IsStopped()
}

// A fakeKernel keeps the addresses that are open, and those that are peers.
type fakeKernel struct {
	mu             sync.Mutex
	exists, intact bool
	elements       map[compiler.Element]bool
	// flushed holds each address whose flows were deleted, with whether it was open then.
	flushed map[string]bool
}

func (k *fakeKernel) edit(edit func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	edit()
}

func (k *fakeKernel) Close() {}

func (k *fakeKernel) Intact() (intact bool) {
	k.edit(func() { intact = k.intact })
	return intact
}

func (k *fakeKernel) Replace(ctx context.Context, all compiler.Change) ([]netip.Addr, error) {
	k.edit(func() { k.exists, k.intact, k.elements = true, true, map[compiler.Element]bool{} })
	return nil, k.Update(ctx, all)
}

func (k *fakeKernel) Update(_ context.Context, change compiler.Change) error {
	k.edit(func() {
		for _, e := range change.RemoveElements {
			delete(k.elements, e)
		}
		for _, e := range change.AddElements {
			k.elements[e] = true
		}
		maps.DeleteFunc(k.elements, func(e compiler.Element, _ bool) bool { return slices.Contains(change.RemoveSets, e.Set) })
	})
	return nil
}

func (k *fakeKernel) CloseAddresses(_ context.Context, addresses []netip.Addr) error {
	k.edit(func() {
		k.intact = false
		for _, address := range addresses {
			delete(k.elements, compiler.Element{Set: compiler.PodsSet, Address: address})
		}
	})
	return nil
}

func (k *fakeKernel) Remove(context.Context) error {
	k.edit(func() { k.exists, k.intact, k.elements = false, false, nil })
	return nil
}

func (k *fakeKernel) deleteFlows(_ context.Context, addresses map[netip.Addr]bool) error {
	k.edit(func() {
		for address := range addresses {
			k.flushed[address.String()] = k.elements[compiler.Element{Set: compiler.PodsSet, Address: address}]
		}
	})
	return nil
}

type fixture struct {
	t *testing.T
	*Enforcer
	policyAPI *fakeSource[*networkpolicy.List]
	podAPI    *fakeSource[*v1.PodList]
	fake      *fakeKernel
}

var forbidden = apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("no"))

// fromNamespace lets each pod be reached by the pods of its namespace.
func fromNamespace() networkpolicy.Policy {
	return networkpolicy.Policy{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "p", ResourceVersion: "1"}, Spec: networkpolicy.Spec{
		PolicyTypes: []string{"Ingress"},
		Ingress:     []networkpolicy.Rule{{From: []networkpolicy.Peer{{PodSelector: &metav1.LabelSelector{}}}}},
	}}
}

func remotePod() *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "far", ResourceVersion: "1"}, Status: v1.PodStatus{PodIPs: []v1.PodIP{{IP: "10.0.2.1"}}}}
}

// newFixture has a table that an earlier process left, in which 10.0.1.1 is open.
func newFixture(t *testing.T, policies ...networkpolicy.Policy) *fixture {
	f := &fixture{
		t: t, policyAPI: &fakeSource[*networkpolicy.List]{list: &networkpolicy.List{Items: policies}},
		podAPI: &fakeSource[*v1.PodList]{list: &v1.PodList{Items: []v1.Pod{*remotePod()}}},
		fake:   &fakeKernel{exists: true, flushed: map[string]bool{}, elements: map[compiler.Element]bool{{Set: compiler.PodsSet, Address: netip.MustParseAddr("10.0.1.1")}: true}},
	}
	f.Enforcer = newEnforcer("node", api{
		policies: f.policyAPI, pods: func(string) kube.Source[*v1.PodList] { return f.podAPI }, offlineStore: func(string) kube.OfflineStore { return nil },
	}, f.fake, func() error { return nil }, newFlowCleaner(f.fake.deleteFlows))
	return f
}

func (f *fixture) run() {
	go func() { _ = f.Run(f.t.Context()) }()
	f.settle()
}

// settle outlasts the longest pause between two tries of a watch.
func (f *fixture) settle() {
	time.Sleep(7 * time.Second)
	synctest.Wait()
}

func (f *fixture) set(name, source string, sandbox Sandbox) {
	f.SetPod(types.UID(name), &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, Annotations: map[string]string{podspec.SourceAnnotation: source}}}, sandbox)
}

// start does what a worker does, and returns the step that holds its progress.
func (f *fixture) start(name, source, address string) *steps.Recorder {
	ctx, recorder := steps.Record(f.t.Context(), "start", "")
	f.set(name, source, Sandbox{})
	go func() {
		err := f.AwaitRules(ctx, types.UID(name))
		if err == nil {
			f.set(name, source, Sandbox{ID: name, Addresses: []string{address}})
			err = f.Open(ctx, types.UID(name), name)
		}
		recorder.End(err)
	}()
	synctest.Wait()
	return recorder
}

// expectStep takes "" for a step that has succeeded, or else a part of its progress.
func (f *fixture) expectStep(r *steps.Recorder, progress string) {
	f.t.Helper()
	if step := r.Step(); step.Error != "" || step.End.IsZero() == (progress == "") || !strings.Contains(step.Progress, progress) {
		f.t.Fatalf("the step is %+v, want the progress %q", step, progress)
	}
}

func (f *fixture) expectKernel(want string) {
	f.t.Helper()
	synctest.Wait()
	got := []string{"none"}
	f.fake.edit(func() {
		if f.fake.exists {
			got = nil
		}
		for e := range f.fake.elements {
			if set, _, _ := strings.Cut(e.Set, "-"); e.Chain == "" {
				got = append(got, fmt.Sprint(set, ":", e.Address))
			}
		}
	})
	if slices.Sort(got); strings.Join(got, " ") != want {
		f.t.Fatalf("the kernel has %q, want %q", got, want)
	}
}

func (f *fixture) expectFlushed(want map[string]bool) {
	f.t.Helper()
	synctest.Wait()
	f.fake.edit(func() {
		if !maps.Equal(f.fake.flushed, want) {
			f.t.Errorf("flows were deleted for %v, want %v", f.fake.flushed, want)
		}
	})
}

func TestWithNoPolicyThereIsOneWatchAndNoTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.run()
		f.expectStep(f.start("new", podspec.SourceAPI, "10.0.1.2"), "")
		f.expectKernel("none")
		if f.expectFlushed(nil); f.podAPI.watched() {
			t.Error("pods are watched")
		}
	})
}

func TestNothingIsFlushedUntilAllIsKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, fromNamespace())
		f.policyAPI.fail(forbidden)
		f.podAPI.fail(forbidden)
		f.run()
		f.set("old", podspec.SourceAPI, Sandbox{ID: "old", Addresses: []string{"10.0.1.1"}, Used: true})
		started := f.start("new", podspec.SourceAPI, "10.0.1.2")
		for _, stage := range []struct {
			progress string
			next     func()
		}{
			{"may not list and watch networkpolicies: run `kubectl apply -f deploy/bridge-rbac.yaml`", func() { f.policyAPI.fail(nil) }},
			{"this node's pods have not all been read", f.PodsKnown},
			{"may not list and watch pods", func() { f.podAPI.fail(nil) }},
		} {
			f.expectStep(started, stage.progress)
			f.expectKernel("pods:10.0.1.1")
			stage.next()
			f.settle()
		}
		f.expectStep(started, "")
		f.expectKernel("peers:10.0.1.1 peers:10.0.1.2 peers:10.0.2.1 pods:10.0.1.1 pods:10.0.1.2")
		f.expectFlushed(map[string]bool{"10.0.1.2": false})
		if err := f.Problem(); err != nil {
			t.Error(err)
		}
	})
}

func TestAListThatReplacesEveryPolicyNeverRemovesTheTable(t *testing.T) {
	f := newFixture(t)
	replaced := func(name string) {
		policy := fromNamespace()
		policy.Name, policy.Spec.Ingress = name, nil
		f.policyAPI.list = &networkpolicy.List{Items: []networkpolicy.Policy{policy}}
	}
	// A sync follows each single change, as it may at worst.
	var syncs []bool
	w := newWatch(f.Enforcer, "networkpolicies", f.api.policies, kube.CacheOptions[*networkpolicy.Policy]{OnChange: func(before, after *networkpolicy.Policy) {
		if after == nil {
			f.compiler.SetPolicy(before.Namespace, before.Name, nil)
		} else {
			f.compiler.SetPolicy(after.Namespace, after.Name, compiler.NewPolicy(after))
		}
		if err := f.sync(t.Context()); err != nil {
			t.Error(err)
		}
		syncs = append(syncs, f.fake.exists)
	}})
	f.policies = w
	f.PodsKnown()
	synctest.Test(t, func(t *testing.T) {
		f.synced = make(chan struct{})
		replaced("first")
		w.start(t.Context())
		defer w.stop()
		f.settle()
		replaced("second")
		f.policyAPI.watcher.Error(&apierrors.NewResourceExpired("too old").ErrStatus)
		f.settle()
	})
	if !slices.Equal(syncs, []bool{true, true, true}) {
		t.Errorf("after each change, there was a table: %v", syncs)
	}
}

func TestAStaticPodStartsWithoutPoliciesAndInheritsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, fromNamespace())
		f.policyAPI.fail(errors.New("no route"))
		f.run()
		f.expectStep(f.start("static", podspec.SourceFile, "10.0.1.1"), "")
		f.expectKernel("")
		f.policyAPI.fail(nil)
		f.PodsKnown()
		f.settle()
		f.expectKernel("peers:10.0.1.1 peers:10.0.2.1 pods:10.0.1.1")
	})
}

func TestAPodThatIsNewerThanThePoliciesWaitsForThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.run()
		f.set("known", podspec.SourceAPI, Sandbox{})
		f.policyAPI.fail(errors.New("no route"))
		f.settle()
		f.expectStep(f.start("known", podspec.SourceAPI, "10.0.1.2"), "")
		started := f.start("new", podspec.SourceAPI, "10.0.1.3")
		f.expectStep(started, "cannot watch networkpolicies: no route")
		f.policyAPI.fail(nil)
		f.settle()
		f.expectStep(started, "")
	})
}

func TestAnAddressHasRightsOnlyWhileItsPodHasIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, fromNamespace())
		f.PodsKnown()
		f.run()
		used := Sandbox{ID: "old", Addresses: []string{"10.0.1.1"}, Used: true}
		f.set("old", podspec.SourceAPI, used)
		f.expectKernel("peers:10.0.1.1 peers:10.0.2.1 pods:10.0.1.1")

		// Another program has stopped the old pod's sandbox, and its worker has not heard.
		f.expectStep(f.start("new", podspec.SourceAPI, "10.0.1.1"), "")
		f.set("old", podspec.SourceAPI, used)
		f.expectKernel("peers:10.0.1.1 peers:10.0.2.1 pods:10.0.1.1")
		f.podAPI.watcher.Delete(remotePod())
		f.expectFlushed(map[string]bool{"10.0.1.1": false, "10.0.2.1": false})

		f.Close(t.Context(), "new", "new")
		f.expectKernel("")
		f.SetPod("old", nil, Sandbox{})
		f.SetPod("new", nil, Sandbox{})
		time.Sleep(linger + checkPeriod)
		if synctest.Wait(); f.podAPI.watched() {
			t.Error("pods are still watched")
		}
	})
}
