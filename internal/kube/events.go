package kube

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"keelson/internal/writes"
)

const eventTimeout = 30 * time.Second

// Events records events and sends them to the API server. Recording never blocks.
type Events struct {
	record.EventRecorder
	broadcaster record.EventBroadcaster
	failures    *atomic.Pointer[writes.Failures]
}

// NewEvents returns a recorder with a rate limit of its own. With a nil client, events go nowhere.
func NewEvents(client *Client, component, host string, qps float32, burst int) (*Events, error) {
	// It would log each event whole, at each try, for as long as the API server is away.
	broadcaster := record.NewBroadcaster(record.WithContext(logr.NewContext(context.Background(), logr.Discard())))
	scheme := runtime.NewScheme()
	if err := v1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	failures := &atomic.Pointer[writes.Failures]{}
	if client != nil {
		limited, err := client.WithLimit(qps, burst)
		if err != nil {
			return nil, err
		}
		broadcaster.StartRecordingToSink(eventSink{limited, failures})
	}
	return &Events{broadcaster.NewRecorder(scheme, v1.EventSource{Component: component, Host: host}), broadcaster, failures}, nil
}

// NodeReference is the subject of a node's events. kubectl describe finds them by its name in place of a UID.
func NodeReference(name string) *v1.ObjectReference {
	return &v1.ObjectReference{Kind: "Node", Name: name, UID: types.UID(name)}
}

// Run stops the sending when ctx ends.
func (e *Events) Run(ctx context.Context) error {
	e.failures.Store(writes.From(ctx))
	<-ctx.Done()
	e.broadcaster.Shutdown()
	return nil
}

type eventSink struct {
	client   *Client
	failures *atomic.Pointer[writes.Failures]
}

func (s eventSink) Create(event *v1.Event) (*v1.Event, error) {
	return s.send(func(ctx context.Context) (*v1.Event, error) {
		return s.client.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
	})
}

func (s eventSink) Update(event *v1.Event) (*v1.Event, error) {
	return s.send(func(ctx context.Context) (*v1.Event, error) {
		return s.client.Events(event.Namespace).Update(ctx, event, metav1.UpdateOptions{})
	})
}

func (s eventSink) Patch(event *v1.Event, patch []byte) (*v1.Event, error) {
	return s.send(func(ctx context.Context) (*v1.Event, error) {
		return s.client.Events(event.Namespace).Patch(ctx, event.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
	})
}

// send reports the refusals that lose events which someone could have read. An outage is
// left to the writes that are retried until it ends, which an event is not.
func (s eventSink) send(write func(context.Context) (*v1.Event, error)) (*v1.Event, error) {
	ctx, cancel := context.WithTimeout(writes.With(context.Background(), s.failures.Load()), eventTimeout)
	defer cancel()
	event, err := write(ctx)
	refused := apierrors.IsForbidden(err) && !apierrors.HasStatusCause(err, v1.NamespaceTerminatingCause) || apierrors.IsInvalid(err)
	if err == nil || refused {
		writes.Report(ctx, writes.Write{Target: writes.API, Kind: "events"}, err)
	}
	return event, err
}
