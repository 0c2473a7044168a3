package tracing

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/emptypb"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/steps"
)

func TestSamplingAndAFullQueue(t *testing.T) {
	for perMillion, want := range map[int32]int{0: 0, 1_000_000: queueSize} {
		e := &Exporter{perMillion: perMillion, queue: make(chan []*tracepb.Span, queueSize)}
		for range 2 * queueSize {
			e.Trace(&v1.Pod{}, steps.Step{})
		}
		if len(e.queue) != want {
			t.Errorf("at %d in a million, %d traces wait, want %d", perMillion, len(e.queue), want)
		}
	}
}

func TestATraceWaitsForACollectorThatIsAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var back atomic.Bool
		var received atomic.Int32
		listener := bufconn.Listen(1 << 16)
		server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			err := stream.RecvMsg(&tracepb.TracesData{})
			received.Add(1)
			return errors.Join(err, stream.SendMsg(&emptypb.Empty{}))
		}))
		go func() { _ = server.Serve(listener) }()
		defer server.Stop()
		connection, err := grpc.NewClient("passthrough:collector", grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				if !back.Load() {
					return nil, errors.New("away")
				}
				return listener.DialContext(ctx)
			}))
		if err != nil {
			t.Fatal(err)
		}
		e := &Exporter{connection, 1_000_000, "n1", make(chan []*tracepb.Span, queueSize)}
		e.Trace(&v1.Pod{}, steps.Step{Kind: "pod start"})
		time.AfterFunc(time.Minute, func() { back.Store(true) })
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		if err := e.Run(ctx); err != nil || received.Load() != 1 {
			t.Errorf("got %v and %d traces, want one", err, received.Load())
		}
	})
}
