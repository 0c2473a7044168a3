package images

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/crio"
)

func TestPolicies(t *testing.T) {
	for _, test := range []struct {
		image          string
		policy         v1.PullPolicy
		broken         error
		reason, events string
		inspections    int
	}{
		{"here", v1.PullIfNotPresent, nil, "", "Pulled", 1},
		{"here", v1.PullNever, nil, "", "Pulled", 1},
		{"here", v1.PullAlways, nil, "", "Pulling Pulled", 1},
		{"new@sha256:" + strings.Repeat("a", 64), v1.PullIfNotPresent, nil, "", "Pulling Pulled", 2},
		{"new", v1.PullNever, nil, ReasonNeverPull, "ErrImageNeverPull", 1},
		{"Upper", v1.PullAlways, nil, ReasonInvalidName, "InspectFailed", 0},
		{"private", v1.PullAlways, nil, ReasonPull, "Pulling Failed", 0},
		{"new", v1.PullIfNotPresent, errors.New("down"), ReasonInspect, "InspectFailed", 1},
		{"new", v1.PullAlways, status.Error(codes.Unknown, "RegistryUnavailable: 503"), ReasonRegistryUnavailable, "Pulling Failed", 0},
		{"new", v1.PullAlways, status.Error(codes.Unknown, "SignatureValidationFailed: no"), ReasonSignature, "Pulling Failed", 0},
	} {
		t.Run(fmt.Sprint(test.image, " ", test.policy), func(t *testing.T) {
			n := newNode(t, Options{})
			n.present["here:latest"], n.broken = true, test.broken
			expect(t, "reason", n.ensure(t.Context(), podWith("a"), test.image, test.policy).Reason, test.reason)
			expect(t, "events", n.reasons(), test.events)
			expect(t, "inspections", n.inspections, test.inspections)
		})
	}
}

func TestBackOffDoublesForOnePodAndImage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, Options{})
		try := func(uid string) *Error { return n.ensure(t.Context(), podWith(uid), "private", v1.PullAlways) }
		for _, seconds := range []time.Duration{10, 20, 40, 80, 160, 300, 300} {
			retryAt := time.Now().Add(seconds * time.Second)
			expect(t, "failure", *try("a"), Error{ReasonPull, "unauthorized", retryAt})
			expect(t, "too soon", *try("a"), Error{ReasonBackOff, `Back-off pulling image "private": ErrImagePull: unauthorized`, retryAt})
			expect(t, "events", n.reasons(), "Pulling Failed BackOff")
			time.Sleep(time.Until(retryAt))
		}
		_ = try("a")
		expect(t, "another pod", try("b").Reason, ReasonPull)
		expect(t, "another image", n.ensure(t.Context(), podWith("a"), "public", v1.PullAlways).Reason, "")
		n.Forget("a")
		expect(t, "after Forget", time.Until(try("a").RetryAt), initialBackOff)
	})
}

func TestPodsShareAPullOnlyWithTheSameCredentials(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, Options{})
		n.pullTime = time.Second
		n.addSecret("right")
		n.addSecret("wrong")
		var pods sync.WaitGroup
		run := func(pod *v1.Pod, want string) {
			pods.Go(func() {
				expect(t, pod.Name, n.ensure(t.Context(), pod, "registry.test/private", v1.PullIfNotPresent).Reason, want)
			})
		}
		for i := range 50 {
			run(podWith(fmt.Sprint(i), "right"), "")
		}
		synctest.Wait()
		run(podWith("mistaken", "wrong"), ReasonPull)
		run(podWith("anonymous"), ReasonPull)
		pods.Wait()
		expect(t, "pulls", len(n.passwords), 3)
	})
}

func TestAPullBeginsAtOnceAndItsEventFollows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, Options{})
		go func() { _ = n.ensure(t.Context(), podWith("a"), "stalled", v1.PullAlways) }()
		synctest.Wait()
		_, active := n.pullCounts()
		expect(t, "pulls active", active, 1)
		expect(t, "events at once", n.reasons(), "")
		time.Sleep(time.Second)
		expect(t, "events after a second", n.reasons(), "Pulling")
	})
}

func TestStalledPullBlocksNoOtherAndEndsWithItsLastPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, Options{})
		var deletions []context.CancelFunc
		for _, uid := range []string{"a", "b"} {
			ctx, cancel := context.WithCancel(t.Context())
			deletions = append(deletions, cancel)
			go func() {
				expect(t, uid, n.ensure(ctx, podWith(uid), "stalled", v1.PullAlways).Reason, "context canceled")
			}()
			synctest.Wait()
		}
		expect(t, "another image", n.ensure(t.Context(), podWith("c"), "public", v1.PullAlways).Reason, "")
		n.reasons()
		for i, remove := range deletions {
			remove()
			synctest.Wait()
			started, active := n.pullCounts()
			expect(t, "pulls started", started, 2)
			expect(t, "pulls active", active, 1-i)
		}
		expect(t, "events", n.reasons(), "")
	})
}

func TestCRIOSharesAPullOnlyInANamespaceAndUnderOneName(t *testing.T) {
	for runtime, want := range map[*crio.Config]int{nil: 1, {}: 3} {
		synctest.Test(t, func(t *testing.T) {
			n := newNode(t, Options{})
			n.pullTime, n.crio = time.Second, runtime
			var pods sync.WaitGroup
			for i, ask := range [][2]string{{"shop", "web"}, {"shop", "web:latest"}, {"bank", "web"}, {"shop", "docker.io/library/web"}} {
				pod := podWith(fmt.Sprint(i))
				pod.Namespace = ask[0]
				pods.Go(func() { expect(t, "reason", n.ensure(t.Context(), pod, ask[1], v1.PullAlways).Reason, "") })
			}
			pods.Wait()
			expect(t, "pulls", len(n.passwords), want)
		})
	}
}

func TestAPullHasAGrowingTimeLimitOnlyIfTheRuntimeWouldLetItStall(t *testing.T) {
	const slow = 50 * time.Minute
	for runtime, want := range map[*crio.Config][]time.Duration{
		nil:                                {slow},
		{PullProgressTimeout: time.Minute}: {slow},
		{}:                                 {20 * time.Minute, 40 * time.Minute, slow},
	} {
		synctest.Test(t, func(t *testing.T) {
			n := newNode(t, Options{})
			n.pullTime, n.crio = slow, runtime
			for i, took := range want {
				start := time.Now()
				err := n.ensure(t.Context(), podWith("a"), "large", v1.PullAlways)
				expect(t, "time", time.Since(start), took)
				expect(t, "cancelled", err.Reason == ReasonPull && strings.Contains(err.Message, "pull_progress_timeout"), i < len(want)-1)
				time.Sleep(maxBackOff)
			}
			expect(t, "present", n.present["large:latest"], true)
		})
	}
}

func TestLimitsDelayPullsAndFailNone(t *testing.T) {
	for options, want := range map[*Options]time.Duration{
		{}:                   time.Second,
		{Serialize: true}:    6 * time.Second,
		{MaxParallel: 2}:     3 * time.Second,
		{QPS: 0.5, Burst: 2}: 9 * time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			n, start := newNode(t, *options), time.Now()
			n.pullTime = time.Second
			var pods sync.WaitGroup
			for i := range 6 {
				pods.Go(func() {
					expect(t, "reason", n.ensure(t.Context(), podWith("a"), fmt.Sprint("image", i), v1.PullAlways).Reason, "")
				})
			}
			pods.Wait()
			expect(t, fmt.Sprintf("time with %+v", options), time.Since(start), want)
		})
	}
}
