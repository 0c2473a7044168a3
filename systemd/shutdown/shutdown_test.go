package shutdown

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/internal/podspec"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A machine is logind and a node whose pods use all their grace. It logs each call with its time.
type machine struct {
	limit   time.Duration
	signals chan error
	began   time.Time

	mu     sync.Mutex
	down   bool
	events []string
}

func (m *machine) logEvent(what ...any) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.events = append(m.events, strings.TrimSpace(fmt.Sprintln(append([]any{time.Since(m.began)}, what...)...)))
}

func (m *machine) want(t *testing.T, events ...string) {
	t.Helper()
	time.Sleep(time.Minute)
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.Equal(m.events, events) {
		t.Errorf("got  %q\nwant %q", m.events, events)
	}
	m.events, m.began = nil, time.Now()
}

func (m *machine) announce(down bool) {
	m.mu.Lock()
	m.down = down
	m.mu.Unlock()
	m.signals <- nil
}

type closer func()

func (c closer) Close() error { c(); return nil }

func (m *machine) Close() error { return nil }

func (m *machine) RaiseDelay(_ context.Context, want time.Duration) (time.Duration, error) {
	return min(want, m.limit), nil
}

func (m *machine) Inhibit(context.Context) (io.Closer, error) {
	m.logEvent("lock")
	return closer(func() { m.logEvent("unlock") }), nil
}

func (m *machine) ShuttingDown(context.Context) (bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.down, nil
}

func (m *machine) WaitForSignal(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case err := <-m.signals:
		return err
	}
}

func (m *machine) SetShuttingDown(down bool) { m.logEvent("down", down) }

func (m *machine) Pods() []*v1.Pod {
	static := map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
	return []*v1.Pod{
		{ObjectMeta: metav1.ObjectMeta{Name: "etcd", Annotations: static}, Spec: v1.PodSpec{PriorityClassName: "system-node-critical"}},
		{ObjectMeta: metav1.ObjectMeta{Name: "web"}, Spec: v1.PodSpec{Priority: new(int32(1000)), TerminationGracePeriodSeconds: new(int64(600))}},
		{ObjectMeta: metav1.ObjectMeta{Name: "batch"}, Spec: v1.PodSpec{Priority: new(int32(-5)), TerminationGracePeriodSeconds: new(int64(3))}},
	}
}

func (m *machine) Stop(ctx context.Context, pod *v1.Pod, gracePeriod time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(gracePeriod):
		m.logEvent(pod.Name)
		return nil
	}
}

func (m *machine) Flush(ctx context.Context) error {
	if ctx.Err() == nil {
		m.logEvent("flush")
	}
	return ctx.Err()
}

type settings = kubeletv1beta1.KubeletConfiguration

func periods(whole, last time.Duration) *settings {
	return &settings{ShutdownGracePeriod: metav1.Duration{Duration: whole}, ShutdownGracePeriodCriticalPods: metav1.Duration{Duration: last}}
}

func byPriority(pairs ...int32) *settings {
	cfg := &settings{}
	for pair := range slices.Chunk(pairs, 2) {
		cfg.ShutdownGracePeriodByPodPriority = append(cfg.ShutdownGracePeriodByPodPriority,
			kubeletv1beta1.ShutdownGracePeriodByPodPriority{Priority: pair[0], ShutdownGracePeriodSeconds: int64(pair[1])})
	}
	return cfg
}

func boot(t *testing.T, cfg *settings, limit time.Duration) *machine {
	m := &machine{limit: limit, signals: make(chan error), began: time.Now()}
	in, err := New(cfg, t.TempDir(), m, prometheus.NewRegistry())
	must(t, err)
	in.connect = func(context.Context) (logind, error) { return m, nil }
	go func() {
		if errors.Is(in.Run(t.Context()), errStaticStopped) {
			m.logEvent("exit")
		}
	}()
	m.want(t, "0s lock")
	return m
}

func TestPodsStopByPriorityAndStatusesAreWrittenBeforeTheLockGoes(t *testing.T) {
	for name, test := range map[string]struct {
		cfg   *settings
		limit time.Duration
		want  string
	}{
		"two periods":      {periods(30*time.Second, 10*time.Second), time.Hour, "3s batch, 20s web, 20s flush, 28s etcd, 28s flush, 28s unlock"},
		"no critical time": {periods(30*time.Second, 0), time.Hour, "3s batch, 28s web, 28s flush, 29s etcd, 29s flush, 29s unlock"},
		"logind's limit":   {periods(time.Minute, 30*time.Second), 20 * time.Second, "3s batch, 10s web, 10s flush, 18s etcd, 18s flush, 18s unlock"},
		"by priority": {byPriority(5000, 7, 0, 10, 2000, 10, 1000, 5), time.Hour,
			"3s batch, 3s flush, 8s web, 8s flush, 15s etcd, 15s flush, 15s unlock"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := boot(t, test.cfg, test.limit)
				m.announce(true)
				m.want(t, strings.Split("0s down true, "+test.want, ", ")...)
			})
		})
	}
}

func TestACancelledShutdownSparesTheRestAndLocksAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := boot(t, periods(30*time.Second, 10*time.Second), time.Hour)
		m.announce(true)
		time.Sleep(5 * time.Second)
		m.announce(false)
		m.want(t, "0s down true", "3s batch", "5s unlock", "5s down false", "5s lock")
	})
}

func TestAShutdownCancelledTooLateForAStaticPodEndsTheAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := boot(t, periods(30*time.Second, 10*time.Second), time.Hour)
		m.announce(true)
		time.Sleep(22 * time.Second)
		m.announce(false)
		m.want(t, "0s down true", "3s batch", "20s web", "20s flush", "22s unlock", "22s down false", "22s exit")
	})
}

func TestALostBusKeepsTheLockUntilThereIsANewOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := boot(t, periods(30*time.Second, 10*time.Second), time.Hour)
		m.announce(false)
		m.signals <- errors.New("closed")
		m.want(t, "1s lock", "1s unlock")
	})
}

func TestBadPeriodsAreNamed(t *testing.T) {
	both := byPriority(0, 5)
	both.ShutdownGracePeriod.Duration = time.Minute
	for want, cfg := range map[string]*settings{
		"shutdownGracePeriod: got -1s":            periods(-time.Second, 0),
		"shutdownGracePeriodCriticalPods: got 2s": periods(time.Second, 2*time.Second),
		"[1].shutdownGracePeriodSeconds: got -1":  byPriority(0, 5, 1, -1),
		"cannot be set together":                  both,
	} {
		if _, err := parseStages(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
