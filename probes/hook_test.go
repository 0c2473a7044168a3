package probes

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// printer is a runtime whose commands take a minute, print size bytes and fail.
type printer struct {
	size           int
	calls, holding atomic.Int64
	overlapped     atomic.Bool
}

func (p *printer) ExecSync(_ context.Context, _ *rt.ExecSyncRequest, options ...grpc.CallOption) (*rt.ExecSyncResponse, error) {
	p.calls.Add(1)
	time.Sleep(time.Minute)
	for _, option := range options {
		if limit, ok := option.(grpc.MaxRecvMsgSizeCallOption); ok && p.size > limit.MaxRecvMsgSize {
			return nil, status.Error(codes.ResourceExhausted, "received message larger than max")
		}
	}
	if p.holding.Add(1) > 1 {
		p.overlapped.Store(true)
	}
	time.Sleep(time.Second)
	p.holding.Add(-1)
	return &rt.ExecSyncResponse{ExitCode: 1}, nil
}

func TestAPodsHooksHoldOneLargeReplyAtATime(t *testing.T) {
	for name, c := range map[string]struct {
		run             func(context.Context, Runtime, Target, *v1.LifecycleHandler) error
		size            int
		calls, failures int64
		overlapped      bool
	}{
		"small preStop":   {PreStopHook, 10, 3, 3, true},
		"large preStop":   {PreStopHook, 16 << 20, 3, 0, false},
		"small postStart": {PostStartHook, 10, 3, 3, true},
		"large postStart": {PostStartHook, 16 << 20, 5, 3, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			runtime, handler := &printer{size: c.size}, &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"print"}}}
			var hooks sync.WaitGroup
			var failures atomic.Int64
			for range 3 {
				hooks.Go(func() {
					if c.run(t.Context(), runtime, Target{Pod: &v1.Pod{}, ContainerID: "c"}, handler) != nil {
						failures.Add(1)
					}
				})
			}
			hooks.Wait()
			if runtime.calls.Load() != c.calls || failures.Load() != c.failures || runtime.overlapped.Load() != c.overlapped {
				t.Errorf("%s: %d calls, %d failures, replies overlapped: %t", name, runtime.calls.Load(), failures.Load(), runtime.overlapped.Load())
			}
		})
	}
}
