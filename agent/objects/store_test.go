package objects

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func pod(uid types.UID) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: string(uid), UID: uid},
		Spec: v1.PodSpec{ServiceAccountName: "default", Containers: []v1.Container{{EnvFrom: []v1.EnvFromSource{
			{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "config"}}},
		}}}},
	}
}

func wantValue(t *testing.T, store *Store, want string) {
	t.Helper()
	if got, err := store.ConfigMap(t.Context(), "shop", "config"); err != nil || got.Data["key"] != want {
		t.Fatalf("got %v, %v; want %q", got, err, want)
	}
}

func wantWatches(t *testing.T, api *server, want int) {
	t.Helper()
	if synctest.Wait(); api.open() != want {
		t.Fatalf("%d watches are open, want %d", api.open(), want)
	}
}

func TestPodsShareAWatchThatWakesThemAndLingers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		var wakes atomic.Int32
		for _, uid := range []types.UID{"a", "b", "a"} {
			store.Track(pod(uid), func() { wakes.Add(1) })
		}
		if _, err := store.ConfigMap(t.Context(), "shop", "config"); !apierrors.IsNotFound(err) {
			t.Fatalf("got %v, want NotFound", err)
		}
		wantWatches(t, api, 1)
		wakes.Store(0)
		api.put("one", false)
		if synctest.Wait(); wakes.Load() != 2 {
			t.Errorf("%d wake-ups, want one for each pod", wakes.Load())
		}
		wantValue(t, store, "one")

		store.Forget("a")
		store.Forget("b")
		time.Sleep(idleWatchTTL / 2)
		wantWatches(t, api, 1)
		store.Track(pod("c"), func() {})
		time.Sleep(2 * idleWatchTTL)
		wantWatches(t, api, 1)
		store.Forget("c")
		time.Sleep(idleWatchTTL)
		wantWatches(t, api, 0)
	})
}

func TestBriefRefusalsAreHiddenAndLastingOnesReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		api.put("one", false)
		api.with(func() { api.refusals = 2 })
		began := time.Now()
		store.Track(pod("a"), func() {})
		wantValue(t, store, "one")
		wantWatches(t, api, 1)
		api.with(func() { api.refusals = 2 })
		if _, _, err := store.Token(t.Context(), pod("a"), nil, 3600); err != nil {
			t.Fatal(err)
		}
		if took := time.Since(began); took > 100*time.Millisecond {
			t.Errorf("the retries took %v", took)
		}

		store, api = start(t)
		api.with(func() { api.refusals = 1000 })
		store.Track(pod("a"), func() {})
		if _, err := store.ConfigMap(t.Context(), "shop", "config"); err == nil || !strings.Contains(err.Error(), "no relationship") {
			t.Errorf("got %v, want the server's refusal", err)
		}
	})
}

func TestAnOutageIsNotAbsenceAndServesWhatIsCached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		api.put("one", false)
		api.setDown(true)
		var woken atomic.Bool
		store.Track(pod("a"), func() { woken.Store(true) })
		if _, err := store.ConfigMap(t.Context(), "shop", "config"); err == nil || apierrors.IsNotFound(err) {
			t.Fatalf("got %v, want the outage", err)
		}
		api.setDown(false)
		if time.Sleep(10 * time.Second); !woken.Load() {
			t.Error("the pod was not woken when the server came back")
		}
		api.setDown(true)
		time.Sleep(10 * time.Minute)
		wantValue(t, store, "one")
	})
}

func TestAnImmutableObjectIsNotWatchedButIsReadAgainForALaterPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		api.put("one", true)
		store.Track(pod("a"), func() {})
		wantValue(t, store, "one")
		wantWatches(t, api, 0)
		store.Forget("a")
		api.put("made again", true)
		store.Track(pod("b"), func() {})
		wantValue(t, store, "made again")
	})
}

func TestATokenIsRefreshedLateInLifeAndKeptThroughAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		want := func(want string) time.Time {
			t.Helper()
			got, refreshAt, err := store.Token(t.Context(), pod("a"), nil, 3600)
			if got != want || (err != nil) != (want == "") {
				t.Fatalf("got %q, %v; want %q", got, err, want)
			}
			synctest.Wait()
			return refreshAt
		}
		wait := time.Until(want("a-1"))
		if wait > 48*time.Minute || wait < 48*time.Minute-tokenJitter {
			t.Errorf("refresh is due in %v, want 80%% of an hour", wait)
		}
		want("a-1")
		time.Sleep(wait)
		want("a-1")
		want("a-2")

		api.setDown(true)
		time.Sleep(59 * time.Minute)
		want("a-2")
		if retry := want("a-2"); !retry.After(time.Now()) {
			t.Error("a failed refresh is due again at once")
		}
		time.Sleep(time.Minute)
		want("")
		api.setDown(false)
		time.Sleep(firstRetry)
		want("a-3")
		store.Forget("a")
		want("a-4")
	})
}

func TestAPodIsWokenOnlyForWhatItHasNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		api.put("one", false)
		var wakes atomic.Int32
		store.Track(pod("a"), func() { wakes.Add(1) })
		wantValue(t, store, "one")
		// The first token is waited for, and the second comes in the background.
		for want := range int32(2) {
			_, refreshAt, err := store.Token(t.Context(), pod("a"), nil, 3600)
			if synctest.Wait(); err != nil || wakes.Load() != want {
				t.Fatalf("got %v and %d wake-ups, want %d", err, wakes.Load(), want)
			}
			time.Sleep(time.Until(refreshAt))
		}
	})
}

func TestANewPodsTokenDoesNotQueueBehindThoseOfRunningPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		gate := make(chan struct{})
		api.with(func() { api.gate = gate })
		var asking sync.WaitGroup
		for i := range 11 {
			requester := pod(types.UID(fmt.Sprint(i)))
			if i < 10 {
				requester.Status.Phase = v1.PodRunning
			}
			asking.Go(func() {
				if _, _, err := store.Token(t.Context(), requester, nil, 3600); err != nil {
					t.Error(err)
				}
			})
			synctest.Wait()
		}
		api.with(func() {
			if api.held != maxTokenRefreshes+1 {
				t.Errorf("%d requests have reached the server, want %d and the new pod's", api.held, maxTokenRefreshes)
			}
		})
		close(gate)
		asking.Wait()
	})
}

func TestALongLivedTokenIsRefreshedDaily(t *testing.T) {
	if got := refreshAge(365 * 24 * time.Hour); got != 24*time.Hour {
		t.Errorf("got %v", got)
	}
}

func TestWithoutAServerReadsFailAndAreNotAbsence(t *testing.T) {
	store := New(nil)
	store.Track(pod("a"), func() {})
	if _, err := store.ConfigMap(t.Context(), "shop", "config"); err == nil || apierrors.IsNotFound(err) {
		t.Errorf("got %v", err)
	}
	store.Forget("a")
}
