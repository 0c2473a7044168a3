package objects

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/writes"
)

// wantFor checks what a pod reads. "" means NotFound.
func wantFor(t *testing.T, store *Store, uid types.UID, want string) {
	t.Helper()
	got, err := store.ConfigMap(kube.ForPod(t.Context(), uid), "shop", "config")
	if want == "" && !apierrors.IsNotFound(err) || want != "" && (err != nil || got.Data["key"] != want) {
		t.Fatalf("pod %s got %v, %v; want %q", uid, got, err, want)
	}
}

func TestANewPodGetsTheImmutableObjectThatExistsNow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		api.put("one", true)
		store.Track(pod("old"), func() {})
		wantFor(t, store, "old", "one")

		api.with(func() { api.object = nil })
		store.Track(pod("early"), func() {})
		wantFor(t, store, "early", "")
		wantFor(t, store, "old", "one")

		synctest.Wait()
		api.put("two", true)
		wantWatches(t, api, 0)
		wantFor(t, store, "early", "two")

		api.put("three", true)
		store.Track(pod("new"), func() {})
		wantFor(t, store, "new", "three")
		wantWatches(t, api, 0)
	})
}

func TestAWaitingPodGetsAnImmutableObjectThatWasCorrected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		api.put("wrong", true)
		store.Track(pod("a"), func() {})
		wantFor(t, store, "a", "wrong")
		api.put("right", true)
		time.Sleep(immutableTTL + time.Second)
		wantFor(t, store, "a", "right")
	})
}

func TestOnlyItsOwnPodsKeepAnObjectThatCannotBeReadAgain(t *testing.T) {
	for _, immutable := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			store, api := start(t)
			api.put("one", immutable)
			store.Track(pod("old"), func() {})
			wantFor(t, store, "old", "one")
			api.setDown(true)
			time.Sleep(time.Minute)
			api.put("two", immutable)
			store.Track(pod("new"), func() {})
			if got, err := store.ConfigMap(kube.ForPod(t.Context(), "new"), "shop", "config"); err == nil || apierrors.IsNotFound(err) {
				t.Errorf("the new pod got %v, %v; want the outage", got, err)
			}
			wantFor(t, store, "old", "one")
			api.setDown(false)
			time.Sleep(time.Minute)
			wantFor(t, store, "new", "two")
		})
	}
}

func TestAPodWithManyObjectsLeavesRoomForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		gate := make(chan struct{})
		api.with(func() { api.gate = gate })
		greedy := pod("greedy")
		for i := range 300 {
			greedy.Spec.ImagePullSecrets = append(greedy.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: fmt.Sprint("login", i)})
		}
		greedy.Namespace = "other"
		store.Track(greedy, func() {})
		store.Track(pod("a"), func() {})
		synctest.Wait()
		api.with(func() {
			if api.held != requestsPerPod+1 {
				t.Errorf("%d requests have reached the server, want %d and the other pod's", api.held, requestsPerPod)
			}
		})
		close(gate)
	})
}

func TestARunningPodsFailingTokenRequestIsListedUntilThePodGoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		failures, running := writes.New(), pod("a")
		running.Status.Phase = v1.PodRunning
		store.Track(running, func() {})
		api.setDown(true)
		for range 2 {
			if _, _, err := store.Token(writes.With(t.Context(), failures), running, nil, 3600); err == nil {
				t.Fatal("got a token from a server that is down")
			}
			time.Sleep(firstRetry)
		}
		if got := failures.List(); len(got) != 1 || got[0].Pod != "a" {
			t.Errorf("the failing writes are %v, want the pod's token request", got)
		}
		if store.Forget("a"); len(failures.List()) != 0 {
			t.Error("the write is still listed")
		}
	})
}
