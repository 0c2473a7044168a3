package probes

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// execFunc is a runtime that answers with a function.
type execFunc func(context.Context, *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error)

func (f execFunc) ExecSync(ctx context.Context, in *rt.ExecSyncRequest, _ ...grpc.CallOption) (*rt.ExecSyncResponse, error) {
	return f(ctx, in)
}

// A bench is one container, whose commands succeed once they have been set to.
type bench struct {
	record.EventRecorder
	scheduler *Scheduler
	target    Target
	wakes     atomic.Int32

	mu     sync.Mutex
	works  map[string]bool
	broken error
	runs   map[string]int
	events []string
}

func newBench(t *testing.T, c v1.Container) *bench {
	c.Name = "app"
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{c}}}
	b := &bench{works: map[string]bool{}, runs: map[string]int{}}
	b.target = Target{Pod: pod, Container: &pod.Spec.Containers[0], ContainerID: "c1", StartedAt: time.Now()}
	b.scheduler = New(execFunc(b.exec), b)
	go func() { _ = b.scheduler.Run(t.Context()) }()
	return b
}

func (b *bench) exec(_ context.Context, in *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.runs[in.Cmd[0]]++
	if b.works[in.Cmd[0]] {
		return &rt.ExecSyncResponse{}, b.broken
	}
	return &rt.ExecSyncResponse{ExitCode: 1, Stderr: []byte("100% down")}, b.broken
}

func (b *bench) Event(object runtime.Object, _, reason, message string) {
	b.with(func() { b.events = append(b.events, object.(*v1.ObjectReference).FieldPath+" "+reason+" "+message) })
}

func (b *bench) with(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
}

func (b *bench) set(command string, works bool) { b.with(func() { b.works[command] = works }) }

func (b *bench) count(command string) (n int) {
	b.with(func() { n = b.runs[command] })
	return n
}

func (b *bench) sync(terminating bool) {
	b.scheduler.Sync("pod", []Target{b.target}, terminating, func() { b.wakes.Add(1) })
}

func (b *bench) after(t *testing.T, d time.Duration, want Result) {
	t.Helper()
	time.Sleep(d)
	synctest.Wait()
	if got, ok := b.scheduler.Result(b.target.ContainerID); !ok || got != want {
		t.Fatalf("result = %+v, %t; want %+v", got, ok, want)
	}
}

func (b *bench) wantEvents(t *testing.T, want ...string) {
	t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.Equal(b.events, want) {
		t.Fatalf("events = %q, want %q", b.events, want)
	}
}

func execProbe(command string) *v1.Probe {
	return &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{command}}},
		PeriodSeconds: 10, TimeoutSeconds: 1, SuccessThreshold: 1, FailureThreshold: 3,
	}
}

func inBubble(t *testing.T, c v1.Container, test func(*testing.T, *bench)) {
	synctest.Test(t, func(t *testing.T) { test(t, newBench(t, c)) })
}

func TestContainerWithoutProbesIsReadyAtOnce(t *testing.T) {
	inBubble(t, v1.Container{}, func(t *testing.T, b *bench) {
		b.sync(false)
		b.after(t, 0, Result{Started: true, Ready: true})
	})
}

func TestQuickAppIsReadyLongBeforeItsPeriodWithoutEvents(t *testing.T) {
	inBubble(t, v1.Container{ReadinessProbe: execProbe("ready")}, func(t *testing.T, b *bench) {
		b.sync(false)
		b.after(t, 100*time.Millisecond, Result{Started: true})
		b.set("ready", true)
		b.after(t, 200*time.Millisecond, Result{Started: true, Ready: true})
		b.wantEvents(t)
		before := b.count("ready")
		b.after(t, time.Minute, Result{Started: true, Ready: true})
		if runs, wakes := b.count("ready")-before, b.wakes.Load(); runs != 6 || wakes != 1 {
			t.Errorf("%d tries in a minute and %d wake-ups, want 6 and 1", runs, wakes)
		}
	})
}

func TestInitialDelayAndSuccessThresholdHold(t *testing.T) {
	probe := execProbe("ready")
	probe.InitialDelaySeconds, probe.SuccessThreshold = 15, 3
	inBubble(t, v1.Container{ReadinessProbe: probe}, func(t *testing.T, b *bench) {
		b.set("ready", true)
		b.sync(false)
		b.after(t, 35*time.Second-time.Millisecond, Result{Started: true})
		b.after(t, time.Millisecond, Result{Started: true, Ready: true})
	})
}

func TestEarlyTriesSpendNoneOfTheStartupBudget(t *testing.T) {
	inBubble(t, v1.Container{StartupProbe: execProbe("up"), LivenessProbe: execProbe("live")}, func(t *testing.T, b *bench) {
		b.sync(false)
		b.after(t, 30*time.Second-time.Millisecond, Result{})
		b.after(t, time.Millisecond, Result{Failed: Startup})
		b.after(t, time.Minute, Result{Failed: Startup})
		b.wantEvents(t, slices.Repeat([]string{"spec.containers{app} Unhealthy Startup probe failed: 100% down"}, 3)...)
		if up, live := b.count("up"), b.count("live"); up > 12 || live != 0 {
			t.Errorf("%d startup and %d liveness tries, want at most 12 and none", up, live)
		}
	})
}

func TestPassedStartupBeginsTheOtherProbes(t *testing.T) {
	c := v1.Container{StartupProbe: execProbe("up"), ReadinessProbe: execProbe("ready"), LivenessProbe: execProbe("live")}
	inBubble(t, c, func(t *testing.T, b *bench) {
		b.set("ready", true)
		b.sync(false)
		b.after(t, 15*time.Second, Result{})
		b.set("up", true)
		b.after(t, 5*time.Second, Result{Started: true, Ready: true})
		b.set("up", false)
		b.after(t, 29*time.Second, Result{Started: true, Ready: true})
		b.after(t, time.Second, Result{Started: true, Ready: true, Failed: Liveness})
	})
}

func TestOneSuccessEndsARunOfFailures(t *testing.T) {
	inBubble(t, v1.Container{LivenessProbe: execProbe("live")}, func(t *testing.T, b *bench) {
		b.sync(false)
		for range 3 {
			b.set("live", false)
			b.after(t, 20*time.Second, Result{Started: true, Ready: true})
			b.set("live", true)
			b.after(t, 10*time.Second, Result{Started: true, Ready: true})
		}
	})
}

func TestAdoptedContainerStaysReadyUntilItFailsItsThreshold(t *testing.T) {
	inBubble(t, v1.Container{StartupProbe: execProbe("up"), ReadinessProbe: execProbe("ready")}, func(t *testing.T, b *bench) {
		b.target.StartedAt, b.target.Adopted = time.Now().Add(-time.Hour), Result{Started: true, Ready: true}
		b.sync(false)
		b.after(t, 0, Result{Started: true, Ready: true})
		b.after(t, 20*time.Second-1, Result{Started: true, Ready: true})
		b.after(t, 10*time.Second, Result{Started: true})
		if n := b.count("up"); n != 0 {
			t.Errorf("the startup probe ran %d times", n)
		}
	})
}

func TestRuntimeErrorsAreNoFailuresButTimeoutsAre(t *testing.T) {
	inBubble(t, v1.Container{LivenessProbe: execProbe("live")}, func(t *testing.T, b *bench) {
		b.broken = errors.New("runtime is away")
		b.sync(false)
		b.after(t, 10*time.Second, Result{Started: true, Ready: true})
		b.wantEvents(t, "spec.containers{app} Unhealthy Liveness probe errored and resulted in unknown state: runtime is away")
		b.after(t, time.Minute, Result{Started: true, Ready: true})
		b.with(func() { b.broken = status.Error(codes.DeadlineExceeded, "timeout 1s exceeded") })
		b.after(t, 30*time.Second, Result{Started: true, Ready: true, Failed: Liveness})
	})
}

func TestTerminationStopsLivenessButNotReadiness(t *testing.T) {
	inBubble(t, v1.Container{ReadinessProbe: execProbe("ready"), LivenessProbe: execProbe("live")}, func(t *testing.T, b *bench) {
		b.set("ready", true)
		b.sync(false)
		b.after(t, time.Second, Result{Started: true, Ready: true})
		b.set("ready", false)
		b.sync(true)
		b.after(t, time.Minute, Result{Started: true})
	})
}

func TestRepeatedSyncsDoNotPostponeProbes(t *testing.T) {
	inBubble(t, v1.Container{LivenessProbe: execProbe("live")}, func(t *testing.T, b *bench) {
		for range 29 {
			b.sync(false)
			b.after(t, time.Second, Result{Started: true, Ready: true})
		}
		b.after(t, time.Second, Result{Started: true, Ready: true, Failed: Liveness})
	})
}

func TestRemovedTargetIsCancelledAndForgotten(t *testing.T) {
	inBubble(t, v1.Container{ReadinessProbe: execProbe("ready")}, func(t *testing.T, b *bench) {
		var running atomic.Int32
		b.scheduler.runtime = execFunc(func(ctx context.Context, _ *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
			running.Add(1)
			defer running.Add(-1)
			<-ctx.Done()
			return nil, ctx.Err()
		})
		b.sync(false)
		b.after(t, time.Minute, Result{Started: true})
		if n := running.Load(); n != 1 {
			t.Fatalf("%d tries in flight, want 1", n)
		}
		b.scheduler.Sync("pod", nil, false, nil)
		synctest.Wait()
		if _, known := b.scheduler.Result("c1"); known || running.Load() != 0 {
			t.Errorf("known = %t with %d tries in flight", known, running.Load())
		}
		b.wantEvents(t)
	})
}

func TestSidecarEventsPointAtInitContainers(t *testing.T) {
	c := v1.Container{ReadinessProbe: execProbe("ready"), RestartPolicy: new(v1.ContainerRestartPolicyAlways)}
	inBubble(t, c, func(t *testing.T, b *bench) {
		b.target.Pod.Spec = v1.PodSpec{InitContainers: b.target.Pod.Spec.Containers}
		b.sync(false)
		b.after(t, 10*time.Second, Result{Started: true})
		b.wantEvents(t, "spec.initContainers{app} Unhealthy Readiness probe failed: 100% down")
	})
}
