package publisher

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube/kubetest"
	"keelson/internal/podspec"
	"keelson/internal/writes"
)

// server stores one pod, with optimistic locking.
type server struct {
	sync.Mutex
	pod    *v1.Pod
	down   bool
	writes int
	// delay is the time that a request takes to arrive.
	delay time.Duration
	// history has each status that was stored.
	history []v1.PodStatus
}

func newServer() *server {
	return &server{pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "p", UID: "u", ResourceVersion: "1"}, Status: v1.PodStatus{Phase: v1.PodPending}}}
}

func (s *server) edit(edit func(*v1.Pod)) *v1.Pod {
	s.Lock()
	defer s.Unlock()
	s.store(edit)
	return s.pod
}

func (s *server) store(edit func(*v1.Pod)) {
	s.pod = s.pod.DeepCopy()
	version, _ := strconv.Atoi(s.pod.ResourceVersion)
	s.pod.ResourceVersion = strconv.Itoa(version + 1)
	edit(s.pod)
	s.history = append(s.history, s.pod.Status)
}

func (s *server) Get(context.Context, string, metav1.GetOptions) (*v1.Pod, error) {
	time.Sleep(s.delay)
	s.Lock()
	defer s.Unlock()
	return s.pod, nil
}

func (s *server) UpdateStatus(_ context.Context, pod *v1.Pod, _ metav1.UpdateOptions) (*v1.Pod, error) {
	time.Sleep(s.delay)
	s.Lock()
	defer s.Unlock()
	if s.down {
		return nil, errors.New("connection refused")
	}
	if pod.ResourceVersion != s.pod.ResourceVersion {
		return nil, apierrors.NewConflict(v1.Resource("pods"), pod.Name, errors.New("modified"))
	}
	s.writes++
	s.store(func(p *v1.Pod) { p.Status, p.Status.ObservedGeneration = *pod.Status.DeepCopy(), 0 })
	return s.pod, nil
}

func (s *server) Patch(_ context.Context, _ string, kind types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string) (*v1.Pod, error) {
	time.Sleep(s.delay)
	s.Lock()
	defer s.Unlock()
	patched, err := kubetest.Patched(s.pod, kind, patch)
	if err != nil {
		return nil, err
	}
	if patched.Status.ObservedGeneration = 0; !equal(&patched.Status, &s.pod.Status) {
		s.writes++
		s.store(func(p *v1.Pod) { p.Status = patched.Status })
	}
	return s.pod, nil
}

func (s *server) Delete(_ context.Context, _ string, options metav1.DeleteOptions) error {
	s.Lock()
	defer s.Unlock()
	if *options.Preconditions.UID == s.pod.UID {
		s.pod = nil
	}
	return nil
}

func (s *server) settled(after time.Duration) (*v1.Pod, int) {
	time.Sleep(after)
	synctest.Wait()
	s.Lock()
	defer s.Unlock()
	return s.pod, s.writes
}

func condition(kind v1.PodConditionType, holds bool) v1.PodCondition {
	if holds {
		return v1.PodCondition{Type: kind, Status: v1.ConditionTrue}
	}
	return v1.PodCondition{Type: kind, Status: v1.ConditionFalse}
}

func reported(phase v1.PodPhase, ready bool) v1.PodStatus {
	return v1.PodStatus{
		Phase: phase, StartTime: &metav1.Time{}, ObservedGeneration: 1,
		Conditions: []v1.PodCondition{condition(v1.PodReady, ready)},
	}
}

func TestOtherWritersKeepTheirConditionsAndMineAreRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newServer()
		publisher, stale := New(api), api.pod
		api.edit(func(p *v1.Pod) { p.Status.Conditions = []v1.PodCondition{condition("gate", true)} })
		publisher.Publish(t.Context(), Report{Stored: stale, Status: reported(v1.PodRunning, true)})
		pod, _ := api.settled(0)
		if podspec.Condition(pod.Status.Conditions, "gate") == nil || podspec.Condition(pod.Status.Conditions, v1.PodReady) == nil {
			t.Fatalf("conditions = %v", pod.Status.Conditions)
		}

		// The server dropped observedGeneration, which is no reason to write again.
		publisher.Publish(t.Context(), Report{Stored: pod, Status: reported(v1.PodRunning, true)})
		if _, writes := api.settled(time.Minute); writes != 2 || publisher.Busy() {
			t.Errorf("%d writes, want the phase and the rest; busy = %v", writes, publisher.Busy())
		}

		unready := api.edit(func(p *v1.Pod) { podspec.Condition(p.Status.Conditions, v1.PodReady).Status = v1.ConditionFalse })
		publisher.Publish(t.Context(), Report{Stored: unready, Status: reported(v1.PodRunning, true)})
		if pod, _ := api.settled(0); podspec.Condition(pod.Status.Conditions, v1.PodReady).Status != v1.ConditionTrue {
			t.Error("the pod stayed unready")
		}
	})
}

func TestOnlyTheNewestStatusIsWrittenAfterAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newServer()
		api.down = true
		publisher, stored := New(api), api.pod
		for _, phase := range []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodSucceeded} {
			publisher.Publish(t.Context(), Report{Stored: stored, Status: reported(phase, false)})
			time.Sleep(10 * time.Minute)
		}
		api.Lock()
		api.down = false
		api.Unlock()
		if pod, writes := api.settled(5 * time.Second); pod.Status.Phase != v1.PodSucceeded || writes != 1 {
			t.Errorf("phase %s after %d writes", pod.Status.Phase, writes)
		}
	})
}

func TestATerminalPhaseIsNeverLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newServer()
		stale := api.pod
		api.edit(func(p *v1.Pod) { p.Status.Phase = v1.PodFailed })
		New(api).Publish(t.Context(), Report{Stored: stale, Status: reported(v1.PodRunning, true)})
		if pod, _ := api.settled(time.Minute); pod.Status.Phase != v1.PodFailed {
			t.Errorf("phase = %s", pod.Status.Phase)
		}
	})
}

func TestAPodLeavesTheAPIOnceReleasedAndAfterItsLastStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newServer()
		publisher := New(api)
		report := Report{Stored: api.edit(func(p *v1.Pod) { p.DeletionGracePeriodSeconds = new(int64(30)) }), Status: reported(v1.PodRunning, false)}
		publisher.Publish(t.Context(), report)
		if pod, _ := api.settled(time.Minute); pod == nil {
			t.Fatal("deleted while it held its volumes")
		}
		report.Status, report.Released = reported(v1.PodFailed, false), true
		publisher.Publish(t.Context(), report)
		if pod, writes := api.settled(0); pod != nil || writes != 2 {
			t.Errorf("pod = %v after %d writes", pod, writes)
		}
	})
}

// keepEditing adds and removes a condition, faster than any request arrives.
func (s *server) keepEditing(ctx context.Context) {
	for n := 0; ctx.Err() == nil; n++ {
		s.edit(func(p *v1.Pod) {
			p.Status.Conditions = slices.DeleteFunc(p.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == "flapping" })
			if n%2 == 0 {
				p.Status.Conditions = slices.Insert(p.Status.Conditions, 0, condition("flapping", true))
			}
		})
		time.Sleep(s.delay / 3)
	}
}

func TestABusyWriterStarvesNoStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newServer()
		api.delay = 100 * time.Millisecond
		publisher, stale := New(api), api.pod
		api.edit(func(p *v1.Pod) { p.Status.Conditions = []v1.PodCondition{condition("gate", true)} })
		editing, stop := context.WithCancel(t.Context())
		go api.keepEditing(editing)

		publisher.Publish(t.Context(), Report{Stored: stale, Status: reported(v1.PodRunning, true)})
		if pod, _ := api.settled(time.Second); pod.Status.Phase != v1.PodRunning || podspec.Condition(pod.Status.Conditions, v1.PodReady) == nil {
			t.Errorf("status = %v", pod.Status)
		}
		publisher.Publish(t.Context(), Report{Stored: stale, Status: reported(v1.PodFailed, false)})
		if pod, _ := api.settled(time.Second); pod.Status.Phase != v1.PodFailed || publisher.Busy() {
			t.Errorf("status = %v; busy = %v", pod.Status, publisher.Busy())
		}
		stop()
		api.settled(time.Second)
		for _, status := range api.history {
			ready := podspec.Condition(status.Conditions, v1.PodReady)
			if podspec.Condition(status.Conditions, "gate") == nil || ready != nil && ready.Status == v1.ConditionTrue && status.Phase != v1.PodRunning {
				t.Fatalf("on the way, the status was %v", status)
			}
		}
	})
}

func TestAPatchSparesAPodThatWasEndedOrReplacedJustBefore(t *testing.T) {
	for name, change := range map[string]func(*v1.Pod){
		"ended":    func(p *v1.Pod) { p.Status.Phase = v1.PodFailed },
		"replaced": func(p *v1.Pod) { p.UID = "another" },
	} {
		for _, phase := range []v1.PodPhase{v1.PodPending, v1.PodRunning, v1.PodSucceeded} {
			synctest.Test(t, func(t *testing.T) {
				api := newServer()
				api.delay = 100 * time.Millisecond
				publisher, stale := New(api), api.pod
				api.edit(func(*v1.Pod) {})
				publisher.Publish(t.Context(), Report{Stored: stale, Status: reported(phase, false)})
				api.settled(api.delay * 5 / 2) // the write has lost, the pod has been read, and a patch is on its way
				want := api.edit(change)
				pod, writes := api.settled(time.Minute)
				if pod.Status.Phase != want.Status.Phase || name == "replaced" && writes > 0 || publisher.Busy() {
					t.Errorf("%s, reporting %s: %d writes left %v; busy = %v", name, phase, writes, pod.Status, publisher.Busy())
				}
			})
		}
	}
}

func TestAStatusThatCannotBeWrittenIsListed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api, failures := newServer(), writes.New()
		api.down = true
		New(api).Publish(writes.With(t.Context(), failures), Report{Stored: api.pod, Status: reported(v1.PodRunning, true)})
		if api.settled(time.Second); len(failures.List()) != 1 {
			t.Errorf("list = %v", failures.List())
		}
		api.Lock()
		api.down = false
		api.Unlock()
		if api.settled(time.Minute); len(failures.List()) != 0 {
			t.Errorf("list = %v", failures.List())
		}
	})
}

func TestAStatusKeepsTheClassThatTheAPIServerGave(t *testing.T) {
	stored, local := v1.PodStatus{QOSClass: v1.PodQOSBurstable}, v1.PodStatus{QOSClass: v1.PodQOSBestEffort}
	if got := merge(&stored, &local).QOSClass; got != v1.PodQOSBurstable {
		t.Errorf("class = %s, which the API server would refuse", got)
	}
}

func TestNoPatchEndsAContainerWithoutEndingItsPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newServer()
		stale := api.edit(func(p *v1.Pod) { p.Status.PodIP = "10.0.0.1" })
		api.edit(func(*v1.Pod) {})
		ended := reported(v1.PodFailed, false)
		ended.Reason = "Evicted"
		ended.ContainerStatuses = []v1.ContainerStatus{{Name: "app", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ExitCode: 137}}}}
		New(api).Publish(t.Context(), Report{Stored: stale, Status: ended})
		if pod, _ := api.settled(time.Minute); pod.Status.Reason != "Evicted" || pod.Status.PodIP != "" || len(pod.Status.Conditions) != 1 {
			t.Errorf("status = %v", pod.Status)
		}
		for _, status := range api.history {
			if (status.Phase == v1.PodFailed) != (len(status.ContainerStatuses) == 1) {
				t.Errorf("on the way, the status was %v", status)
			}
		}
	})
}
