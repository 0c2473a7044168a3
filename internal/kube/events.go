package kube

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
)

const eventTimeout = 30 * time.Second

// Events records events and sends them to the API server. Recording never blocks.
type Events struct {
	record.EventRecorder
	broadcaster record.EventBroadcaster
}

// NewEvents returns a recorder with a rate limit of its own. With a nil client, events go nowhere.
func NewEvents(client *Client, component, host string, qps float32, burst int) (*Events, error) {
	// It would log each event whole, at each try, for as long as the API server is away.
	broadcaster := record.NewBroadcaster(record.WithContext(logr.NewContext(context.Background(), logr.Discard())))
	scheme := runtime.NewScheme()
	if err := v1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	if client != nil {
		limited, err := client.WithLimit(qps, burst)
		if err != nil {
			return nil, err
		}
		broadcaster.StartRecordingToSink(eventSink{limited})
	}
	return &Events{broadcaster.NewRecorder(scheme, v1.EventSource{Component: component, Host: host}), broadcaster}, nil
}

// NodeReference is the subject of a node's events. kubectl describe finds them by its name in place of a UID.
func NodeReference(name string) *v1.ObjectReference {
	return &v1.ObjectReference{Kind: "Node", Name: name, UID: types.UID(name)}
}

// Run stops the sending when ctx ends.
func (e *Events) Run(ctx context.Context) error {
	<-ctx.Done()
	e.broadcaster.Shutdown()
	return nil
}

type eventSink struct{ client *Client }

func (s eventSink) Create(event *v1.Event) (*v1.Event, error) {
	ctx, cancel := context.WithTimeout(context.Background(), eventTimeout)
	defer cancel()
	return s.client.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
}

func (s eventSink) Update(event *v1.Event) (*v1.Event, error) {
	ctx, cancel := context.WithTimeout(context.Background(), eventTimeout)
	defer cancel()
	return s.client.Events(event.Namespace).Update(ctx, event, metav1.UpdateOptions{})
}

func (s eventSink) Patch(event *v1.Event, patch []byte) (*v1.Event, error) {
	ctx, cancel := context.WithTimeout(context.Background(), eventTimeout)
	defer cancel()
	return s.client.Events(event.Namespace).Patch(ctx, event.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
}
