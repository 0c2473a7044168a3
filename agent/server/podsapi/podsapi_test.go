package podsapi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	api "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"keelson/agent/resources/socket"
	"keelson/internal/gates"
	"keelson/internal/version"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *store) set(uid types.UID, phase v1.PodPhase) {
	s.Update(uid, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Status: v1.PodStatus{Phase: phase}})
}

func describe(t *testing.T, data []byte) string {
	var pod v1.Pod
	must(t, pod.Unmarshal(data))
	return fmt.Sprint(pod.UID, " ", pod.Status.Phase)
}

func start(t *testing.T, release *version.Current, synced chan struct{}) (*Server, api.PodsClient) {
	s := New(t.TempDir(), gates.Set{Current: release}, synced, prometheus.NewRegistry())
	s.limiter.SetBurst(1000)
	done := make(chan struct{})
	go func() { _ = s.Run(t.Context()); close(done) }()
	conn, err := socket.Dial(s.path)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close(); <-done })
	return s, api.NewPodsClient(conn)
}

var whenReady = grpc.WaitForReady(true)

func TestListGetAndWatch(t *testing.T) {
	synced := make(chan struct{})
	s, client := start(t, nil, synced)
	s.set("b", v1.PodRunning)
	if _, err := client.ListPods(t.Context(), &api.ListPodsRequest{}, whenReady); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("before the sources have synced: %v", err)
	}
	s.set("a", v1.PodPending)
	close(synced)
	list, err := client.ListPods(t.Context(), &api.ListPodsRequest{})
	must(t, err)
	one, err := client.GetPod(t.Context(), &api.GetPodRequest{PodUID: "b"})
	must(t, err)
	if len(list.Pods) != 2 || describe(t, list.Pods[0]) != "a Pending" || describe(t, one.Pod) != "b Running" {
		t.Errorf("got %v and %v", list, one)
	}
	if _, err := client.GetPod(t.Context(), &api.GetPodRequest{PodUID: "c"}); status.Code(err) != codes.NotFound {
		t.Errorf("an unknown pod: %v", err)
	}

	stream, err := client.WatchPods(t.Context(), &api.WatchPodsRequest{})
	must(t, err)
	expect := func(events ...string) {
		t.Helper()
		for _, want := range events {
			event, err := stream.Recv()
			must(t, err)
			if got := fmt.Sprint(event.Type, " ", describe(t, event.Pod)); got != want {
				t.Fatalf("got %q, want %q", got, want)
			}
		}
	}
	expect("ADDED a Pending", "ADDED b Running", "INITIAL_SYNC_COMPLETE  ")
	s.set("b", v1.PodRunning)
	s.Update("never seen", nil)
	s.set("a", v1.PodFailed)
	s.Update("a", nil)
	s.set("a", v1.PodPending)
	expect("MODIFIED a Failed", "DELETED a Failed", "ADDED a Pending")

	s.limiter.SetLimit(rate.Every(time.Hour))
	s.limiter.SetBurst(0)
	if _, err := client.ListPods(t.Context(), &api.ListPodsRequest{}); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("over the limit: %v", err)
	}
}

func TestASlowWatcherSkipsVersionsAndIsBounded(t *testing.T) {
	s := newStore()
	w, _, err := s.watch()
	must(t, err)
	for range 2 * maxBacklog {
		s.set("a", v1.PodRunning)
	}
	s.set("a", v1.PodSucceeded)
	s.Update("a", nil)
	changes, err := s.take(w)
	if err != nil || len(changes) != 2 || changes[0].deleted || changes[0].pod.Status.Phase != v1.PodSucceeded || !changes[1].deleted {
		t.Fatalf("got %v, %v", changes, err)
	}
	for range maxBacklog {
		s.set("a", v1.PodRunning)
		s.Update("a", nil)
	}
	if _, err := s.take(w); !errors.Is(err, errTooSlow) || len(w.backlog) > 0 {
		t.Errorf("got %v, with %d changes kept", err, len(w.backlog))
	}
	var errs []error
	for range maxWatchers {
		_, _, err := s.watch()
		errs = append(errs, err)
	}
	if refused := slices.IndexFunc(errs, func(err error) bool { return err != nil }); refused != maxWatchers-1 {
		t.Errorf("watcher %d was the first to be refused", refused)
	}
}

func TestTheSocketFollowsTheGate(t *testing.T) {
	release, synced := version.NewCurrent(version.Oldest), make(chan struct{})
	close(synced)
	s, client := start(t, release, synced)
	for range 2 {
		must(t, wait.PollUntilContextTimeout(t.Context(), time.Millisecond, 20*time.Second, true, func(context.Context) (bool, error) {
			_, err := os.Stat(s.path)
			return errors.Is(err, fs.ErrNotExist), nil
		}))
		release.Set(version.Newest)
		stream, err := client.WatchPods(t.Context(), &api.WatchPodsRequest{}, whenReady)
		must(t, err)
		_, err = stream.Recv()
		must(t, err)
		release.Set(version.Oldest)
		if _, err := stream.Recv(); status.Code(err) != codes.Unavailable {
			t.Fatalf("a watch, once the gate is off: %v", err)
		}
	}
}
