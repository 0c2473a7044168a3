package cri

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/internal/wake"
)

const (
	// relistInterval is the time between the relists that make up for lost events.
	relistInterval = 30 * time.Second
	// pollInterval is the time between relists when there are no reliable events.
	pollInterval = time.Second
)

// An EventSource is a runtime that can be read and asked for its events.
type EventSource interface {
	Reader
	GetContainerEvents(context.Context, *rt.GetEventsRequest, ...grpc.CallOption) (grpc.ServerStreamingClient[rt.ContainerEventResponse], error)
}

// A ListedPod is a pod that has a sandbox or a container in the runtime, as a relist found it.
type ListedPod struct {
	Namespace, Name string
	// Static is true if the sandbox is annotated as a static pod's.
	Static bool
	// SandboxReady is true if the pod has a ready sandbox.
	SandboxReady bool

	// fingerprint changes when any sandbox or container is added, is removed or changes state.
	fingerprint uint64
}

// A Listener receives a Watcher's notifications. Neither method may block: containerd stalls while an event
// waits to be read.
type Listener interface {
	// Changed is called when a pod should be read from the runtime again.
	Changed(uid types.UID)
	// Listed is called with the result of each relist. The map is read-only.
	Listed(pods map[types.UID]ListedPod)
}

// A Watcher reports which pods have changed in the runtime, from CRI events and periodic relists. It passes on
// only a UID and never an event's status, so a late, lost or repeated event does no harm.
type Watcher struct {
	runtime          EventSource
	listener         Listener
	eventsUnreliable bool
	seed             maphash.Seed
	relist           wake.Signal
	streaming        atomic.Bool
	// lastRelist is when the latest relist began.
	lastRelist atomic.Pointer[time.Time]
}

// NewWatcher returns a Watcher. version is the runtime's answer to the Version call.
func NewWatcher(runtime EventSource, version *rt.VersionResponse, listener Listener) *Watcher {
	return &Watcher{
		runtime:  runtime,
		listener: listener,
		// containerd 1.x hands each event to only one of its subscribers.
		eventsUnreliable: version.GetRuntimeName() == "containerd" && strings.HasPrefix(strings.TrimPrefix(version.GetRuntimeVersion(), "v"), "1."),
		seed:             maphash.MakeSeed(),
		relist:           wake.New(),
	}
}

// Run watches until ctx ends.
func (w *Watcher) Run(ctx context.Context) error {
	var subscription sync.WaitGroup
	defer subscription.Wait()
	subscription.Go(func() { w.subscribe(ctx) })

	var known map[types.UID]ListedPod
	for failing := false; ctx.Err() == nil; {
		began := time.Now()
		previous := w.lastRelist.Swap(&began)
		pods, err := w.list(ctx)
		if client, ok := w.runtime.(*Client); ok {
			client.metrics.observeRelist(previous, began, err)
		}
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil && !failing:
			slog.Warn("Waiting for the container runtime", "cause", ErrorMessage(err))
		case err == nil:
			if failing {
				slog.Info("The container runtime is back")
			}
			w.notifyChanges(known, pods)
			known = pods
		}
		failing = err != nil

		interval := relistInterval
		if failing || w.eventsUnreliable || !w.streaming.Load() {
			interval = pollInterval
		}
		wake.Sleep(ctx, interval, w.relist)
	}
	return nil
}

// SinceLastRelist returns how long ago the latest relist began. Relists go on while the runtime is down, but not while
// the listener is blocked.
func (w *Watcher) SinceLastRelist() time.Duration {
	if lastRelist := w.lastRelist.Load(); lastRelist != nil {
		return time.Since(*lastRelist)
	}
	return 0
}

func (w *Watcher) notifyChanges(before, after map[types.UID]ListedPod) {
	w.listener.Listed(after)
	for uid, pod := range after {
		if before[uid] != pod {
			w.listener.Changed(uid)
		}
	}
	for uid := range before {
		if _, still := after[uid]; !still {
			w.listener.Changed(uid)
		}
	}
}

func (w *Watcher) list(ctx context.Context) (map[types.UID]ListedPod, error) {
	sandboxes, err := w.runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
	if err != nil {
		return nil, fmt.Errorf("list sandboxes: %w", err)
	}
	containers, err := w.runtime.ListContainers(ctx, &rt.ListContainersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	type entry struct {
		id    string
		state int32
	}
	pods := map[types.UID]ListedPod{}
	for _, sandbox := range sandboxes.GetItems() {
		// A sandbox without the label was not created by a kubelet.
		uid := types.UID(sandbox.GetLabels()[spec.LabelPodUID])
		if uid == "" {
			continue
		}
		pod := pods[uid]
		pod.Namespace, pod.Name = sandbox.GetMetadata().GetNamespace(), sandbox.GetMetadata().GetName()
		pod.Static = podspec.IsStaticSource(sandbox.GetAnnotations())
		pod.SandboxReady = pod.SandboxReady || sandbox.GetState() == rt.PodSandboxState_SANDBOX_READY
		pod.fingerprint += maphash.Comparable(w.seed, entry{sandbox.GetId(), int32(sandbox.GetState())})
		pods[uid] = pod
	}
	for _, container := range containers.GetContainers() {
		labels := container.GetLabels()
		uid := types.UID(labels[spec.LabelPodUID])
		if uid == "" {
			continue
		}
		pod := pods[uid]
		pod.Namespace, pod.Name = labels[spec.LabelPodNamespace], labels[spec.LabelPodName]
		pod.fingerprint += maphash.Comparable(w.seed, entry{container.GetId(), int32(container.GetState())})
		pods[uid] = pod
	}
	return pods, nil
}

// subscribe keeps the CRI event stream open, and reopens it whenever it ends.
func (w *Watcher) subscribe(ctx context.Context) {
	logged := false
	for ctx.Err() == nil {
		err := w.stream(ctx)
		w.streaming.Store(false)
		w.relist.Send()

		pause := pollInterval
		// CRI-O with its events turned off ends the stream cleanly.
		if status.Code(err) == codes.Unimplemented || errors.Is(err, io.EOF) {
			if !logged {
				slog.Info("The container runtime sends no events, so it is listed once a second")
			}
			logged, pause = true, relistInterval
		}
		wake.Sleep(ctx, pause, nil)
	}
}

func (w *Watcher) stream(ctx context.Context) error {
	events, err := w.runtime.GetContainerEvents(ctx, &rt.GetEventsRequest{})
	if err != nil {
		return err
	}
	// The runtime does not confirm a subscription. Relists stay at pollInterval for one more interval, so that at
	// least one comes after the subscription has taken effect.
	established := time.AfterFunc(pollInterval, func() { w.streaming.Store(true) })
	defer established.Stop()
	for {
		event, err := events.Recv()
		if err != nil {
			return err
		}
		uid := types.UID(event.GetPodSandboxStatus().GetMetadata().GetUid())
		// Only a pod's worker creates and starts containers, and it reads the pod again after each call.
		switch kind := event.GetContainerEventType(); {
		case kind == rt.ContainerEventType_CONTAINER_CREATED_EVENT, kind == rt.ContainerEventType_CONTAINER_STARTED_EVENT:
		case uid != "":
			w.listener.Changed(uid)
		case kind == rt.ContainerEventType_CONTAINER_STOPPED_EVENT:
			w.relist.Send()
		}
	}
}
