package kube

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/record"

	"keelson/internal/writes"
)

const eventTimeout = 30 * time.Second

// Events records events and sends them to the API server. Recording never blocks.
type Events struct {
	record.EventRecorder
	broadcaster record.EventBroadcaster
}

// NewEvents returns a recorder with its own rate limit, which reports rejected events to failures. With a nil client,
// events are discarded.
func NewEvents(client *Client, source v1.EventSource, qps float32, burst int, failures *writes.Failures) *Events {
	// The broadcaster must not log: during an API outage it would print every event in full at every retry.
	broadcaster := record.NewBroadcaster(record.WithContext(logr.NewContext(context.Background(), logr.Discard())))
	if client != nil {
		broadcaster.StartRecordingToSink(eventSink{client.WithLimit(qps, burst), failures})
	}
	scheme := runtime.NewScheme()
	utilruntime.Must(v1.AddToScheme(scheme))
	return &Events{broadcaster.NewRecorder(scheme, source), broadcaster}
}

// NodeReference returns the involved object for a node's events. Where the UID is not known, kubectl describe
// accepts the name in its place.
func NodeReference(name string) *v1.ObjectReference {
	return &v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: types.UID(name)}
}

// Run waits until ctx ends, and then stops sending events.
func (e *Events) Run(ctx context.Context) error {
	<-ctx.Done()
	e.broadcaster.Shutdown()
	return nil
}

type eventSink struct {
	client   *Client
	failures *writes.Failures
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

// send makes one write, and reports it as failing only if the API server rejects the event. Other errors are not
// reported: an event is not retried until an outage ends, so nothing would clear the report.
func (s eventSink) send(write func(context.Context) (*v1.Event, error)) (*v1.Event, error) {
	ctx, cancel := context.WithTimeout(writes.With(context.Background(), s.failures), eventTimeout)
	defer cancel()
	event, err := write(ctx)
	refused := apierrors.IsForbidden(err) && !apierrors.HasStatusCause(err, v1.NamespaceTerminatingCause) || apierrors.IsInvalid(err)
	if err == nil || refused {
		writes.Report(ctx, writes.Write{Target: writes.API, Kind: "events"}, err)
	}
	return event, err
}
