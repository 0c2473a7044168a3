package cri

import (
	"context"
	"io"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
)

// onePod is a runtime that holds one container, and the listener of its watcher.
type onePod struct {
	Reader
	grpc.ClientStream
	ctx    context.Context
	events chan *rt.ContainerEventResponse
	// streamEnd ends each stream at once, if it is set.
	streamEnd error

	mu      sync.Mutex
	state   rt.ContainerState
	lists   int
	changed []types.UID
}

func (p *onePod) ListPodSandbox(context.Context, *rt.ListPodSandboxRequest, ...grpc.CallOption) (*rt.ListPodSandboxResponse, error) {
	return &rt.ListPodSandboxResponse{Items: []*rt.PodSandbox{{Id: "made by hand"}}}, nil
}

func (p *onePod) ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lists++
	return &rt.ListContainersResponse{Containers: []*rt.Container{{Id: "c", State: p.state, Labels: map[string]string{spec.LabelPodUID: "pod"}}}}, nil
}

func (p *onePod) GetContainerEvents(context.Context, *rt.GetEventsRequest, ...grpc.CallOption) (grpc.ServerStreamingClient[rt.ContainerEventResponse], error) {
	return p, nil
}

func (p *onePod) Recv() (*rt.ContainerEventResponse, error) {
	if p.streamEnd != nil {
		return nil, p.streamEnd
	}
	select {
	case event := <-p.events:
		return event, nil
	case <-p.ctx.Done():
		return nil, p.ctx.Err()
	}
}

func (p *onePod) Listed(map[types.UID]ListedPod) {}

func (p *onePod) Changed(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.changed = append(p.changed, uid)
}

func TestExitIsNoticedWithOrWithoutItsEvent(t *testing.T) {
	stopped := rt.ContainerEventType_CONTAINER_STOPPED_EVENT
	named := &rt.PodSandboxStatus{Metadata: &rt.PodSandboxMetadata{Uid: "pod"}}
	for name, test := range map[string]struct {
		version   string
		streamEnd error
		event     *rt.ContainerEventResponse
		within    time.Duration
		idleLists int // at most, in ten minutes
	}{
		"delivered":            {event: &rt.ContainerEventResponse{ContainerEventType: stopped, PodSandboxStatus: named}, idleLists: 25},
		"without its sandbox":  {event: &rt.ContainerEventResponse{ContainerEventType: stopped}, idleLists: 25},
		"lost":                 {within: relistInterval, idleLists: 25},
		"not implemented":      {streamEnd: status.Error(codes.Unimplemented, ""), within: pollInterval, idleLists: 650},
		"turned off":           {streamEnd: io.EOF, within: pollInterval, idleLists: 650},
		"given to another one": {version: "v1.7.27", within: pollInterval, idleLists: 650},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := &onePod{ctx: t.Context(), events: make(chan *rt.ContainerEventResponse), streamEnd: test.streamEnd}
				watcher := NewWatcher(p, &rt.VersionResponse{RuntimeName: "containerd", RuntimeVersion: test.version}, p)
				go func() { _ = watcher.Run(t.Context()) }()
				time.Sleep(10*time.Minute + pollInterval/2)

				p.mu.Lock()
				if p.lists > test.idleLists || !slices.Equal(p.changed, []types.UID{"pod"}) {
					t.Errorf("while idle: %d lists, and changes %q", p.lists, p.changed)
				}
				p.state, p.changed = rt.ContainerState_CONTAINER_EXITED, nil
				p.mu.Unlock()
				if test.event != nil {
					p.events <- test.event
				}
				time.Sleep(test.within)
				synctest.Wait()

				p.mu.Lock()
				defer p.mu.Unlock()
				if !slices.Equal(p.changed, []types.UID{"pod"}) {
					t.Errorf("changes within %s: %q", test.within, p.changed)
				}
			})
		})
	}
}
