// Package simulated is a container runtime that runs nothing. It keeps sandboxes and containers
// in memory, and answers a call about one pod at a cost that does not depend on the others.
//
// Of what a real runtime leaves on a node, it makes the two things that an agent watches:
// a container's log file and its memory cgroup.
package simulated

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A Runtime implements CRI's two services. The messages that it holds are replaced, never changed,
// so a reply may share them.
type Runtime struct {
	rt.UnimplementedRuntimeServiceServer
	rt.UnimplementedImageServiceServer

	root  string
	calls atomic.Int64

	mu         sync.Mutex
	serial     uint32
	sandboxes  map[string]*sandbox
	containers map[string]*container
	// pods holds each pod's sandboxes, by the pod's UID.
	pods        map[string][]*sandbox
	subscribers map[chan *rt.ContainerEventResponse]context.Context
}

// New returns an empty runtime for the node whose file system is at root.
func New(root string) *Runtime {
	return &Runtime{
		root: root, sandboxes: map[string]*sandbox{}, containers: map[string]*container{}, pods: map[string][]*sandbox{},
		subscribers: map[chan *rt.ContainerEventResponse]context.Context{},
	}
}

// Server returns a server of both services, whose calls are counted.
func (r *Runtime) Server() *grpc.Server {
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		r.calls.Add(1)
		return handle(ctx, request)
	}))
	rt.RegisterRuntimeServiceServer(server, r)
	rt.RegisterImageServiceServer(server, r)
	return server
}

// Calls returns how many calls have been served.
func (r *Runtime) Calls() int64 { return r.calls.Load() }

// Pods returns how many pods have a sandbox.
func (r *Runtime) Pods() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.pods)
}

// GetContainerEvents streams every change from now on.
func (r *Runtime) GetContainerEvents(_ *rt.GetEventsRequest, stream grpc.ServerStreamingServer[rt.ContainerEventResponse]) error {
	ctx, cancel := context.WithCancel(stream.Context())
	events := make(chan *rt.ContainerEventResponse, 1024)
	r.mu.Lock()
	r.subscribers[events] = ctx
	r.mu.Unlock()
	defer func() {
		cancel() // first, since announce may be holding the lock for this subscriber
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.subscribers, events)
	}()
	for {
		select {
		case <-ctx.Done():
			return nil
		case event := <-events:
			if err := stream.Send(event); err != nil {
				return err
			}
		}
	}
}

// announce needs the lock. Like containerd, it waits for a subscriber that has fallen behind.
func (r *Runtime) announce(kind rt.ContainerEventType, id string, s *sandbox) {
	event := &rt.ContainerEventResponse{ContainerId: id, ContainerEventType: kind, CreatedAt: now(), PodSandboxStatus: s.status}
	for _, c := range s.containers {
		event.ContainersStatuses = append(event.ContainersStatuses, c.status)
	}
	for events, ctx := range r.subscribers {
		select {
		case events <- event:
		case <-ctx.Done():
		}
	}
}

func now() int64 { return time.Now().UnixNano() }
