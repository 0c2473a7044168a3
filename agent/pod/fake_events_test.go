package pod

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A fakeStream is one subscription to the runtime's events. A nil event breaks it.
type fakeStream struct {
	grpc.ClientStream
	ctx    context.Context
	events chan *rt.ContainerEventResponse
}

func (f fakeRuntime) GetContainerEvents(ctx context.Context, _ *rt.GetEventsRequest, _ ...grpc.CallOption) (grpc.ServerStreamingClient[rt.ContainerEventResponse], error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.eventless {
		return nil, grpcstatus.Error(codes.Unimplemented, "no events")
	}
	f.stream = &fakeStream{ctx: ctx, events: make(chan *rt.ContainerEventResponse, 64)}
	return f.stream, nil
}

func (s *fakeStream) Recv() (*rt.ContainerEventResponse, error) {
	select {
	case event := <-s.events:
		if event != nil {
			return event, nil
		}
	case <-s.ctx.Done():
	}
	return nil, errInjected
}

func (s *fakeStream) send(event *rt.ContainerEventResponse) {
	select {
	case s.events <- event:
	default:
	}
}

// emit sends an event, or loses, delays or repeats it.
func (w *world) emit(kind rt.ContainerEventType, id string, sandbox *fakeSandbox) {
	if w.agent == nil || w.agent.stream == nil {
		return
	}
	stream := w.agent.stream
	event := &rt.ContainerEventResponse{ContainerId: id, ContainerEventType: kind, PodSandboxStatus: &rt.PodSandboxStatus{Metadata: sandbox.Metadata}}
	dice := w.dice("event", id)
	if dice.Float64() >= 2*w.faultRate {
		stream.send(event)
		return
	}
	luck := pick(dice, "IS LOST", "IS LATE", "IS REPEATED", "NAMES NO POD", "BREAKS THE STREAM")
	w.record(entry{what: kind.String(), subject: id, outcome: luck})
	switch luck {
	case "IS REPEATED":
		stream.send(event)
		fallthrough
	case "IS LATE":
		time.AfterFunc(upTo(dice, 10*time.Second), func() { stream.send(event) })
	case "NAMES NO POD":
		event.PodSandboxStatus = nil
		stream.send(event)
	case "BREAKS THE STREAM":
		stream.send(nil)
	}
}
