// Package tracing sends the record of a pod's start to an OpenTelemetry collector.
//
// The steps have been timed already, so it needs OTLP's messages and none of the SDK.
package tracing

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	mathrand "math/rand/v2"
	"strings"
	"time"

	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/steps"
	"keelson/internal/version"
)

const (
	// exportMethod takes a message with the same fields as TracesData. Its own package would link an HTTP gateway.
	exportMethod    = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
	defaultEndpoint = "localhost:4317"
	exportTimeout   = 10 * time.Second
	// queueSize is how many traces wait for a collector that is unreachable. Further ones are dropped.
	queueSize = 256
)

// An Exporter samples traces and sends them, over gRPC without TLS as stock does.
type Exporter struct {
	connection *grpc.ClientConn
	perMillion int32
	node       string
	queue      chan []*tracepb.Span
}

// New returns an exporter that connects when it has something to send.
func New(endpoint string, perMillion int32, node string) (*Exporter, error) {
	connection, err := grpc.NewClient(cmp.Or(endpoint, defaultEndpoint), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, fmt.Errorf("tracing.endpoint: %w", err)
	}
	return &Exporter{connection, perMillion, node, make(chan []*tracepb.Span, queueSize)}, nil
}

// Trace takes a pod's start, whose parts are its steps. It does not block.
func (e *Exporter) Trace(pod *v1.Pod, start steps.Step) {
	if mathrand.Int32N(1_000_000) >= e.perMillion {
		return
	}
	podAttributes := attributes("k8s.namespace.name", pod.Namespace, "k8s.pod.name", pod.Name, "k8s.pod.uid", string(pod.UID))
	select {
	case e.queue <- spans(start, newID(16), nil, podAttributes):
	default:
	}
}

// Run sends traces until ctx ends.
func (e *Exporter) Run(ctx context.Context) error {
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return e.connection.Close()
		case trace := <-e.queue:
			// A trace waits for a collector that is unreachable. One that a collector refuses is dropped.
			for again := true; again && ctx.Err() == nil; {
				err := e.export(ctx, trace)
				if err != nil && !failing && ctx.Err() == nil {
					slog.Warn("Cannot send traces", "endpoint", e.connection.Target(), "err", err)
				}
				failing = err != nil
				again = status.Code(err) == codes.DeadlineExceeded && e.connection.GetState() != connectivity.Ready
			}
		}
	}
}

func (e *Exporter) export(ctx context.Context, trace []*tracepb.Span) error {
	ctx, cancel := context.WithTimeout(ctx, exportTimeout)
	defer cancel()
	request := &tracepb.TracesData{ResourceSpans: []*tracepb.ResourceSpans{{
		Resource:   &resourcepb.Resource{Attributes: attributes("service.name", "kubelet", "host.name", e.node, "k8s.node.name", e.node)},
		ScopeSpans: []*tracepb.ScopeSpans{{Scope: &commonpb.InstrumentationScope{Name: "keelson", Version: version.Keelson}, Spans: trace}},
	}}}
	return e.connection.Invoke(ctx, exportMethod, request, &emptypb.Empty{}, grpc.WaitForReady(true))
}

// spans returns one for a step, and one for each part of it that has ended.
func spans(step steps.Step, trace, parent []byte, podAttributes []*commonpb.KeyValue) []*tracepb.Span {
	span := &tracepb.Span{
		TraceId: trace, SpanId: newID(8), ParentSpanId: parent, Name: step.Kind, Kind: tracepb.Span_SPAN_KIND_INTERNAL,
		StartTimeUnixNano: uint64(step.Start.UnixNano()), EndTimeUnixNano: uint64(step.End.UnixNano()), Attributes: podAttributes,
	}
	if step.Subject != "" {
		span.Attributes = append(attributes("keelson.subject", step.Subject), podAttributes...)
	}
	if step.Error != "" {
		span.Status = &tracepb.Status{Code: tracepb.Status_STATUS_CODE_ERROR, Message: strings.ToValidUTF8(step.Error, "?")}
	}
	all := []*tracepb.Span{span}
	for _, part := range step.Parts {
		if !part.End.IsZero() {
			all = append(all, spans(part, trace, span.SpanId, podAttributes)...)
		}
	}
	return all
}

func attributes(pairs ...string) (all []*commonpb.KeyValue) {
	for i := 0; i < len(pairs); i += 2 {
		all = append(all, &commonpb.KeyValue{Key: pairs[i], Value: &commonpb.AnyValue{Value: &commonpb.AnyValue_StringValue{StringValue: pairs[i+1]}}})
	}
	return all
}

func newID(size int) []byte {
	id := make([]byte, size)
	_, _ = rand.Read(id) // it never fails
	return id
}
