package proxy

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

// conflictEvents records an AddressInUse event on a Service whose address another Service holds. The event's name
// depends only on the two Services, so all nodes together create one event.
type conflictEvents struct {
	cluster *clusterState
	added   wake.Signal

	mu      sync.Mutex
	pending map[string]service.Conflict // by the event's name
}

func newConflictEvents(cluster *clusterState) *conflictEvents {
	return &conflictEvents{cluster: cluster, added: wake.New(), pending: map[string]service.Conflict{}}
}

// add queues the event for a conflict. It does not block.
func (e *conflictEvents) add(c service.Conflict) {
	_, name, _ := cache.SplitMetaNamespaceKey(c.Service) // the model made the key
	sum := sha256.Sum256([]byte(string(c.UID) + " " + c.Holder))
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pending[fmt.Sprintf("%s.%x", name, sum[:8])] = c
	e.added.Send()
}

// Run sends events until ctx ends.
func (e *conflictEvents) Run(ctx context.Context, client *kube.Client) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-e.added:
			retryWrite(ctx, writes.Write{Target: writes.API, Kind: "Service event"}, slowBackoff(), func() error { return e.send(ctx, client) })
		}
	}
}

// send tries each pending event once, and returns the last failure.
func (e *conflictEvents) send(ctx context.Context, client *kube.Client) (failure error) {
	e.mu.Lock()
	batch := e.pending
	e.pending = map[string]service.Conflict{}
	e.mu.Unlock()
	for name, c := range batch {
		if !e.cluster.hasConflict(c) {
			continue
		}
		namespace, serviceName, _ := cache.SplitMetaNamespaceKey(c.Service)
		if err := createEvent(ctx, client, e.cluster.nodeName, v1.Event{
			ObjectMeta:     metav1.ObjectMeta{Namespace: namespace, Name: name},
			InvolvedObject: v1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: namespace, Name: serviceName, UID: c.UID},
			Type:           v1.EventTypeWarning, Reason: "AddressInUse", Action: "ServeAddress",
			Message: c.Error() + ", so this Service is not served on it.",
		}); err != nil {
			failure = err
			e.add(c)
		}
	}
	return failure
}

// recordStarting records kube-proxy's Starting event on the Node, after the first lists have succeeded.
func (c *clusterState) recordStarting(ctx context.Context, client *kube.Client) error {
	if !c.synced.Wait(ctx) {
		return nil
	}
	retryWrite(ctx, writes.Write{Target: writes.API, Kind: "proxy's Starting event"}, slowBackoff(), func() error {
		return createEvent(ctx, client, c.nodeName, v1.Event{
			ObjectMeta:     metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: fmt.Sprintf("%s.%x", c.nodeName, c.started.UnixNano())},
			InvolvedObject: *kube.NodeReference(c.nodeName),
			Type:           v1.EventTypeNormal, Reason: "Starting", Action: "StartKubeProxy", Message: "Starting Keelson's proxy half.",
		})
	})
	return nil
}

// createEvent also succeeds if the event already exists, or its namespace is gone or terminating. client-go's recorder
// is not used: it needs a queue and caches, and would give each node's event a different name.
func createEvent(ctx context.Context, client *kube.Client, node string, event v1.Event) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	now := metav1.Now()
	event.Source, event.ReportingController, event.ReportingInstance = v1.EventSource{Component: "kube-proxy", Host: node}, "kube-proxy", "kube-proxy-"+node
	event.FirstTimestamp, event.LastTimestamp, event.Count = now, now, 1
	_, err := client.Events(event.Namespace).Create(ctx, &event, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) || apierrors.HasStatusCause(err, v1.NamespaceTerminatingCause) {
		return nil
	}
	return err
}
