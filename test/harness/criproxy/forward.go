package criproxy

import (
	"context"
	"errors"
	"io"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A frame is a message as it is on the wire.
type frame struct{ bytes []byte }

// verbatim is the codec that leaves frames as they are.
type verbatim struct{}

func (verbatim) Name() string { return "proto" }

func (verbatim) Marshal(message any) ([]byte, error) { return message.(*frame).bytes, nil }

func (verbatim) Unmarshal(data []byte, message any) error {
	message.(*frame).bytes = data
	return nil
}

// handle serves one call of any method.
func (p *Proxy) handle(caller grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(caller)
	headers, _ := metadata.FromIncomingContext(caller.Context())
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(caller.Context(), headers))
	defer cancel()

	request, streams := describe(method)
	if request == nil {
		return p.relay(ctx, method, caller, nil)
	}
	var first frame
	if err := caller.RecvMsg(&first); err != nil {
		return err
	}
	if err := proto.Unmarshal(first.bytes, request); err != nil {
		return status.Errorf(codes.InvalidArgument, "decode the request of %s: %v", method, err)
	}
	fault := p.record(request)
	if fault != nil && fault.kind == hold {
		if err := fault.wait(ctx); err != nil {
			return err
		}
	}
	switch {
	case method == runtimeapi.RuntimeService_GetContainerEvents_FullMethodName:
		return p.relayEvents(ctx, method, caller, &first)
	case fault == nil || fault.kind == hold:
		return p.relay(ctx, method, caller, &first)
	case streams:
		return status.Errorf(codes.Internal, "%s is a stream, and has no single reply to lose or delay", method)
	default:
		return p.withhold(ctx, method, caller, &first, fault)
	}
}

// describe returns an empty request of a CRI method, and whether its reply is a stream.
// The request is nil for a method of any other service.
func describe(method string) (request proto.Message, streams bool) {
	name := strings.ReplaceAll(strings.TrimPrefix(method, "/"), "/", ".")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
	descriptor, ok := found.(protoreflect.MethodDescriptor)
	if !ok || !strings.HasPrefix(name, "runtime.v1.") {
		return nil, false
	}
	input, err := protoregistry.GlobalTypes.FindMessageByName(descriptor.Input().FullName())
	if err != nil {
		return nil, false
	}
	return input.New().Interface(), descriptor.IsStreamingServer()
}

// relay copies both directions of a call until the runtime ends it. first is a request already read, if any.
func (p *Proxy) relay(ctx context.Context, method string, caller grpc.ServerStream, first *frame) error {
	runtime, err := p.runtime.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	go func() {
		// A failure to send shows up as the error of RecvMsg below.
		if first != nil {
			_ = runtime.SendMsg(first)
		} else {
			_ = pump(caller.RecvMsg, runtime.SendMsg)
		}
		_ = runtime.CloseSend()
	}()
	err = pump(runtime.RecvMsg, caller.SendMsg)
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func pump(receive, send func(any) error) error {
	for {
		var message frame
		if err := receive(&message); err != nil {
			return err
		}
		if err := send(&message); err != nil {
			return err
		}
	}
}

func (p *Proxy) relayEvents(ctx context.Context, method string, caller grpc.ServerStream, request *frame) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.events, cancel)()
	if p.events.Err() == nil {
		if err := p.relay(ctx, method, caller, request); p.events.Err() == nil {
			return err
		}
	}
	return status.Errorf(codes.Unimplemented, "unknown method %s", method)
}

// withhold lets the runtime finish a call even if the caller gives up, then loses or delays the reply.
func (p *Proxy) withhold(ctx context.Context, method string, caller grpc.ServerStream, request *frame, fault *Fault) error {
	headers, _ := metadata.FromOutgoingContext(ctx)
	var reply frame
	result := p.runtime.Invoke(metadata.NewOutgoingContext(p.life, headers), method, request, &reply)
	if fault.kind == lose {
		fault.reach()
		return status.FromContextError(context.DeadlineExceeded).Err()
	}
	if err := fault.wait(ctx); err != nil {
		return err
	}
	if result != nil {
		return result
	}
	return caller.SendMsg(&reply)
}
