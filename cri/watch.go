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
	// repairInterval is the pace of the lists that make up for lost events.
	repairInterval = 30 * time.Second
	// pollInterval is their pace when there are no events to rely on.
	pollInterval = time.Second
)

// An EventSource is a runtime that can be listed and asked for its events.
type EventSource interface {
	Lister
	GetContainerEvents(context.Context, *rt.GetEventsRequest, ...grpc.CallOption) (grpc.ServerStreamingClient[rt.ContainerEventResponse], error)
}

// A Resident is a pod of which the runtime holds something.
type Resident struct {
	Namespace, Name string
	// Static is true if the pod came from a manifest.
	Static bool
	// Live is true if the pod has a ready sandbox.
	Live bool

	// fingerprint changes when any sandbox or container comes, goes or changes state.
	fingerprint uint64
}

// A Listener hears from a Watcher. Neither method may block: containerd stalls
// while an event waits to be read.
type Listener interface {
	// Changed says that a pod should be read again.
	Changed(uid types.UID)
	// Listed gives all that the runtime held a moment ago. The map is read-only.
	Listed(residents map[types.UID]Resident)
}

// A Watcher tells which pods have changed in the runtime. It passes on no state,
// so an event that is late, lost or repeated can do no harm.
type Watcher struct {
	runtime    EventSource
	listener   Listener
	unreliable bool
	seed       maphash.Seed
	relist     wake.Signal
	streaming  atomic.Bool
	// turned is when the loop last began a turn.
	turned atomic.Pointer[time.Time]
}

// NewWatcher prepares a watcher of the runtime that gave version.
func NewWatcher(runtime EventSource, version *rt.VersionResponse, listener Listener) *Watcher {
	return &Watcher{
		runtime:  runtime,
		listener: listener,
		// containerd 1.x hands each event to only one of its subscribers.
		unreliable: version.GetRuntimeName() == "containerd" && strings.HasPrefix(strings.TrimPrefix(version.GetRuntimeVersion(), "v"), "1."),
		seed:       maphash.MakeSeed(),
		relist:     wake.New(),
	}
}

// Run watches until ctx ends.
func (w *Watcher) Run(ctx context.Context) error {
	var subscription sync.WaitGroup
	defer subscription.Wait()
	subscription.Go(func() { w.subscribe(ctx) })

	var known map[types.UID]Resident
	failing := false
	for {
		began := time.Now()
		previous := w.turned.Swap(&began)
		residents, err := w.list(ctx)
		if timer, ok := w.runtime.(listTimer); ok {
			timer.listed(previous, began, err)
		}
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil && !failing:
			slog.Warn("Waiting for the container runtime", "cause", Message(err))
		case err == nil:
			if failing {
				slog.Info("The container runtime is back")
			}
			w.report(known, residents)
			known = residents
		}
		failing = err != nil

		interval := repairInterval
		if failing || w.unreliable || !w.streaming.Load() {
			interval = pollInterval
		}
		select {
		case <-ctx.Done():
			return nil
		case <-w.relist:
		case <-time.After(interval):
		}
	}
}

// Idle returns how long ago the watcher last came round. A runtime that is down
// does not hold it up, but a listener that is stuck does.
func (w *Watcher) Idle() time.Duration {
	if turned := w.turned.Load(); turned != nil {
		return time.Since(*turned)
	}
	return 0
}

func (w *Watcher) report(before, after map[types.UID]Resident) {
	w.listener.Listed(after)
	for uid, resident := range after {
		if before[uid] != resident {
			w.listener.Changed(uid)
		}
	}
	for uid := range before {
		if _, still := after[uid]; !still {
			w.listener.Changed(uid)
		}
	}
}

func (w *Watcher) list(ctx context.Context) (map[types.UID]Resident, error) {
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
	residents := map[types.UID]Resident{}
	for _, sandbox := range sandboxes.GetItems() {
		// What lacks the label was made by hand, and is not a pod's.
		uid := types.UID(sandbox.GetLabels()[spec.LabelPodUID])
		if uid == "" {
			continue
		}
		resident := residents[uid]
		resident.Namespace, resident.Name = sandbox.GetMetadata().GetNamespace(), sandbox.GetMetadata().GetName()
		resident.Static = podspec.IsStaticSource(sandbox.GetAnnotations())
		resident.Live = resident.Live || sandbox.GetState() == rt.PodSandboxState_SANDBOX_READY
		resident.fingerprint += maphash.Comparable(w.seed, entry{sandbox.GetId(), int32(sandbox.GetState())})
		residents[uid] = resident
	}
	for _, container := range containers.GetContainers() {
		labels := container.GetLabels()
		uid := types.UID(labels[spec.LabelPodUID])
		if uid == "" {
			continue
		}
		resident := residents[uid]
		resident.Namespace, resident.Name = labels[spec.LabelPodNamespace], labels[spec.LabelPodName]
		resident.fingerprint += maphash.Comparable(w.seed, entry{container.GetId(), int32(container.GetState())})
		residents[uid] = resident
	}
	return residents, nil
}

// subscribe keeps a stream of events open, for as long as the runtime has one.
func (w *Watcher) subscribe(ctx context.Context) {
	said := false
	for {
		err := w.stream(ctx)
		w.streaming.Store(false)
		w.relist.Send()

		pause := pollInterval
		// CRI-O with its events turned off ends the stream cleanly.
		if status.Code(err) == codes.Unimplemented || errors.Is(err, io.EOF) {
			if !said {
				slog.Info("The container runtime sends no events, so it is listed once a second")
			}
			said, pause = true, repairInterval
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (w *Watcher) stream(ctx context.Context) error {
	events, err := w.runtime.GetContainerEvents(ctx, &rt.GetEventsRequest{})
	if err != nil {
		return err
	}
	// The runtime does not confirm a subscription. Lists go on at the quick pace
	// for a moment, so that one of them follows it for certain.
	trust := time.AfterFunc(pollInterval, func() { w.streaming.Store(true) })
	defer trust.Stop()
	for {
		event, err := events.Recv()
		if err != nil {
			return err
		}
		uid := types.UID(event.GetPodSandboxStatus().GetMetadata().GetUid())
		// Only a pod's worker creates and starts, and it looks again after each call.
		switch kind := event.GetContainerEventType(); {
		case kind == rt.ContainerEventType_CONTAINER_CREATED_EVENT, kind == rt.ContainerEventType_CONTAINER_STARTED_EVENT:
		case uid != "":
			w.listener.Changed(uid)
		case kind == rt.ContainerEventType_CONTAINER_STOPPED_EVENT:
			w.relist.Send()
		}
	}
}
