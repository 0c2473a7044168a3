package plan

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const leave = "leave its Services' endpoints"

func deletedEndpoint(grace int64, names ...string) *State {
	s := scene(v1.RestartPolicyAlways, names...)
	for _, name := range names {
		s.run(name)
	}
	s.EndpointTimeout, s.Pod.DeletionTimestamp, s.Pod.DeletionGracePeriodSeconds = 2*time.Second, &metav1.Time{Time: epoch}, &grace
	return s
}

func TestAnEndpointIsSignalledOnceItHasLeft(t *testing.T) {
	s := deletedEndpoint(30, "app", "other")
	s.Pod.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{}}
	expect(t, s, leave, "finish the preStop hook of container app")
	s.edit("app0", func(l *LocalState) { l.PreStopDone = true })
	expect(t, s, leave)
	s.LeftEndpoints = true
	expect(t, s, "stop container app", "stop container other")
}

func TestTheWaitForEndpointsIsBounded(t *testing.T) {
	for grace, want := range map[int64]time.Duration{30: 2 * time.Second, 4: time.Second, 2: 500 * time.Millisecond} {
		s := deletedEndpoint(grace, "app")
		if got := s.settle().Actions[0].Deadline.Sub(epoch); got != want {
			t.Errorf("a grace period of %d s allows a wait of %v, want %v", grace, got, want)
		}
		s.Now = epoch.Add(want)
		expect(t, s, "stop container app")
		if got := s.settle().Actions[0].Deadline.Sub(epoch); got != seconds(grace) {
			t.Errorf("the wait has made a grace period of %d s last %v", grace, got)
		}
	}
}

func TestWhoDoesNotWaitForEndpoints(t *testing.T) {
	for name, edit := range map[string]func(*State){
		"in no Service":      func(s *State) { s.EndpointTimeout = 0 },
		"deleted by force":   func(s *State) { s.Gone = true },
		"deleted now":        func(s *State) { s.Pod.DeletionGracePeriodSeconds = new(int64(1)) },
		"evicted for memory": func(s *State) { s.Eviction = &Eviction{Grace: new(time.Duration(0))} },
		"evicted for disk":   func(s *State) { s.Eviction = &Eviction{Grace: new(time.Second)} },
		"signalled before":   func(s *State) { s.edit("app0", func(l *LocalState) { l.Signalled = true }) },
		"restarted by a probe": func(s *State) {
			s.Pod.DeletionTimestamp = nil
			s.edit("app0", func(l *LocalState) { l.FailedProbe = "liveness" })
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := deletedEndpoint(30, "app")
			edit(s)
			expect(t, s, "stop container app")
		})
	}
}

func TestAForcedDeletionEndsTheWaitForEndpoints(t *testing.T) {
	s := deletedEndpoint(30, "app")
	expect(t, s, leave)
	s.Pod.DeletionGracePeriodSeconds = new(int64(0))
	expect(t, s, "stop container app")
}

func TestASoftEvictionWaitsForEndpoints(t *testing.T) {
	s := deletedEndpoint(30, "app")
	s.Pod.DeletionTimestamp, s.Eviction = nil, &Eviction{Grace: new(10 * time.Second)}
	expect(t, s, leave)
}
