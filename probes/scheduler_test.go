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

func (fn execFunc) ExecSync(ctx context.Context, in *rt.ExecSyncRequest, _ ...grpc.CallOption) (*rt.ExecSyncResponse, error) {
	return fn(ctx, in)
}

// A fixture is one container, whose commands succeed once they have been set to.
type fixture struct {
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

func newFixture(t *testing.T, c v1.Container) *fixture {
	c.Name = "app"
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{c}}}
	f := &fixture{works: map[string]bool{}, runs: map[string]int{}}
	f.target = Target{Pod: pod, Container: &pod.Spec.Containers[0], ContainerID: "c1", StartedAt: time.Now()}
	f.scheduler = New(execFunc(f.exec), f)
	go func() { _ = f.scheduler.Run(t.Context()) }()
	return f
}

func (f *fixture) exec(_ context.Context, in *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.runs[in.Cmd[0]]++
	if f.works[in.Cmd[0]] {
		return &rt.ExecSyncResponse{}, f.broken
	}
	return &rt.ExecSyncResponse{ExitCode: 1, Stderr: []byte("100% down")}, f.broken
}

func (f *fixture) Event(object runtime.Object, _, reason, message string) {
	f.with(func() { f.events = append(f.events, object.(*v1.ObjectReference).FieldPath+" "+reason+" "+message) })
}

func (f *fixture) with(fn func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	fn()
}

func (f *fixture) set(command string, works bool) { f.with(func() { f.works[command] = works }) }

func (f *fixture) count(command string) (n int) {
	f.with(func() { n = f.runs[command] })
	return n
}

func (f *fixture) sync(terminating bool) {
	f.scheduler.Sync("pod", []Target{f.target}, terminating, func() { f.wakes.Add(1) })
}

func (f *fixture) after(t *testing.T, d time.Duration, want Result) {
	t.Helper()
	time.Sleep(d)
	synctest.Wait()
	if got, ok := f.scheduler.Result(f.target.ContainerID); !ok || got != want {
		t.Fatalf("result = %+v, %t; want %+v", got, ok, want)
	}
}

func (f *fixture) wantEvents(t *testing.T, want ...string) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Equal(f.events, want) {
		t.Fatalf("events = %q, want %q", f.events, want)
	}
}

func execProbe(command string) *v1.Probe {
	return &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{command}}},
		PeriodSeconds: 10, TimeoutSeconds: 1, SuccessThreshold: 1, FailureThreshold: 3,
	}
}

func inBubble(t *testing.T, c v1.Container, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) { test(t, newFixture(t, c)) })
}

func TestContainerWithoutProbesIsReadyAtOnce(t *testing.T) {
	inBubble(t, v1.Container{}, func(t *testing.T, f *fixture) {
		f.sync(false)
		f.after(t, 0, Result{Started: true, Ready: true})
	})
}

func TestQuickAppIsReadyLongBeforeItsPeriodWithoutEvents(t *testing.T) {
	inBubble(t, v1.Container{ReadinessProbe: execProbe("ready")}, func(t *testing.T, f *fixture) {
		f.sync(false)
		f.after(t, 100*time.Millisecond, Result{Started: true})
		f.set("ready", true)
		f.after(t, 200*time.Millisecond, Result{Started: true, Ready: true})
		f.wantEvents(t)
		before := f.count("ready")
		f.after(t, time.Minute, Result{Started: true, Ready: true})
		if runs, wakes := f.count("ready")-before, f.wakes.Load(); runs != 6 || wakes != 1 {
			t.Errorf("%d tries in a minute and %d wake-ups, want 6 and 1", runs, wakes)
		}
	})
}

func TestInitialDelayAndSuccessThresholdHold(t *testing.T) {
	probe := execProbe("ready")
	probe.InitialDelaySeconds, probe.SuccessThreshold = 15, 3
	inBubble(t, v1.Container{ReadinessProbe: probe}, func(t *testing.T, f *fixture) {
		f.set("ready", true)
		f.sync(false)
		f.after(t, 35*time.Second-time.Millisecond, Result{Started: true})
		f.after(t, time.Millisecond, Result{Started: true, Ready: true})
	})
}

func TestEarlyAttemptsDoNotCountTowardTheFailureThreshold(t *testing.T) {
	inBubble(t, v1.Container{StartupProbe: execProbe("up"), LivenessProbe: execProbe("live")}, func(t *testing.T, f *fixture) {
		f.sync(false)
		f.after(t, 30*time.Second-time.Millisecond, Result{})
		f.after(t, time.Millisecond, Result{Failed: Startup})
		f.after(t, time.Minute, Result{Failed: Startup})
		f.wantEvents(t, slices.Repeat([]string{"spec.containers{app} Unhealthy Startup probe failed: 100% down"}, 3)...)
		if up, live := f.count("up"), f.count("live"); up > 12 || live != 0 {
			t.Errorf("%d startup and %d liveness tries, want at most 12 and none", up, live)
		}
	})
}

func TestPassedStartupBeginsTheOtherProbes(t *testing.T) {
	c := v1.Container{StartupProbe: execProbe("up"), ReadinessProbe: execProbe("ready"), LivenessProbe: execProbe("live")}
	inBubble(t, c, func(t *testing.T, f *fixture) {
		f.set("ready", true)
		f.sync(false)
		f.after(t, 15*time.Second, Result{})
		f.set("up", true)
		f.after(t, 5*time.Second, Result{Started: true, Ready: true})
		f.set("up", false)
		f.after(t, 29*time.Second, Result{Started: true, Ready: true})
		f.after(t, time.Second, Result{Started: true, Ready: true, Failed: Liveness})
	})
}

func TestOneSuccessEndsARunOfFailures(t *testing.T) {
	inBubble(t, v1.Container{LivenessProbe: execProbe("live")}, func(t *testing.T, f *fixture) {
		f.sync(false)
		for range 3 {
			f.set("live", false)
			f.after(t, 20*time.Second, Result{Started: true, Ready: true})
			f.set("live", true)
			f.after(t, 10*time.Second, Result{Started: true, Ready: true})
		}
	})
}

func TestAdoptedContainerStaysReadyUntilItFailsItsThreshold(t *testing.T) {
	inBubble(t, v1.Container{StartupProbe: execProbe("up"), ReadinessProbe: execProbe("ready")}, func(t *testing.T, f *fixture) {
		f.target.StartedAt, f.target.Adopted = time.Now().Add(-time.Hour), Result{Started: true, Ready: true}
		f.sync(false)
		f.after(t, 0, Result{Started: true, Ready: true})
		f.after(t, 20*time.Second-1, Result{Started: true, Ready: true})
		f.after(t, 10*time.Second, Result{Started: true})
		if n := f.count("up"); n != 0 {
			t.Errorf("the startup probe ran %d times", n)
		}
	})
}

func TestRuntimeErrorsAreNoFailuresButTimeoutsAre(t *testing.T) {
	inBubble(t, v1.Container{LivenessProbe: execProbe("live")}, func(t *testing.T, f *fixture) {
		f.broken = errors.New("runtime is away")
		f.sync(false)
		f.after(t, 10*time.Second, Result{Started: true, Ready: true})
		f.wantEvents(t, "spec.containers{app} Unhealthy Liveness probe errored and resulted in unknown state: runtime is away")
		f.after(t, time.Minute, Result{Started: true, Ready: true})
		f.with(func() { f.broken = status.Error(codes.DeadlineExceeded, "timeout 1s exceeded") })
		f.after(t, 30*time.Second, Result{Started: true, Ready: true, Failed: Liveness})
	})
}

func TestTerminationStopsLivenessButNotReadiness(t *testing.T) {
	inBubble(t, v1.Container{ReadinessProbe: execProbe("ready"), LivenessProbe: execProbe("live")}, func(t *testing.T, f *fixture) {
		f.set("ready", true)
		f.sync(false)
		f.after(t, time.Second, Result{Started: true, Ready: true})
		f.set("ready", false)
		f.sync(true)
		f.after(t, time.Minute, Result{Started: true})
	})
}

func TestRepeatedSyncsDoNotPostponeProbes(t *testing.T) {
	inBubble(t, v1.Container{LivenessProbe: execProbe("live")}, func(t *testing.T, f *fixture) {
		for range 29 {
			f.sync(false)
			f.after(t, time.Second, Result{Started: true, Ready: true})
		}
		f.after(t, time.Second, Result{Started: true, Ready: true, Failed: Liveness})
	})
}

func TestRemovedTargetIsCancelledAndForgotten(t *testing.T) {
	inBubble(t, v1.Container{ReadinessProbe: execProbe("ready")}, func(t *testing.T, f *fixture) {
		var running atomic.Int32
		f.scheduler.runtime = execFunc(func(ctx context.Context, _ *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
			running.Add(1)
			defer running.Add(-1)
			<-ctx.Done()
			return nil, ctx.Err()
		})
		f.sync(false)
		f.after(t, time.Minute, Result{Started: true})
		if n := running.Load(); n != 1 {
			t.Fatalf("%d tries in flight, want 1", n)
		}
		f.scheduler.Sync("pod", nil, false, nil)
		synctest.Wait()
		if _, known := f.scheduler.Result("c1"); known || running.Load() != 0 {
			t.Errorf("known = %t with %d tries in flight", known, running.Load())
		}
		f.wantEvents(t)
	})
}

func TestSidecarEventsPointAtInitContainers(t *testing.T) {
	c := v1.Container{ReadinessProbe: execProbe("ready"), RestartPolicy: new(v1.ContainerRestartPolicyAlways)}
	inBubble(t, c, func(t *testing.T, f *fixture) {
		f.target.Pod.Spec = v1.PodSpec{InitContainers: f.target.Pod.Spec.Containers}
		f.sync(false)
		f.after(t, 10*time.Second, Result{Started: true})
		f.wantEvents(t, "spec.initContainers{app} Unhealthy Readiness probe failed: 100% down")
	})
}
