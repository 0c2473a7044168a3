package network

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"keelson/internal/kube"
	"keelson/network/service"
)

// follow keeps the cluster up to date until ctx ends.
func (c *cluster) follow(ctx context.Context, client *kube.Client) error {
	const proxied = "!" + service.LabelProxyName + ",!" + v1.IsHeadlessService
	failures := &watchFailures{server: client.Host(), last: map[string]time.Time{}}
	mirrors := []interface {
		Run(context.Context) error
		Synced() <-chan struct{}
	}{
		kube.NewMirror(client.Services(""), kube.MirrorOptions[*v1.Service]{
			LabelSelector: proxied, FieldSelector: "spec.clusterIP!=None",
			OnChange: c.onService, OnError: failures.of("services"),
		}),
		kube.NewMirror(client.EndpointSlices(""), kube.MirrorOptions[*discoveryv1.EndpointSlice]{
			LabelSelector: proxied,
			OnChange:      c.onSlice, OnError: failures.of("endpointslices"),
		}),
		kube.NewMirror(client.Nodes(), kube.MirrorOptions[*v1.Node]{
			FieldSelector: fields.OneTermEqualSelector("metadata.name", c.nodeName).String(),
			Trim:          func(node *v1.Node) { node.Status = v1.NodeStatus{Addresses: node.Status.Addresses} },
			OnChange:      c.onNode, OnError: failures.of("nodes"),
		}),
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, mirror := range mirrors {
		group.Go(func() error { return mirror.Run(ctx) })
	}
	for _, mirror := range mirrors {
		select {
		case <-mirror.Synced():
		case <-ctx.Done():
			return group.Wait()
		}
	}
	close(c.synced)
	return group.Wait()
}

// watchFailures logs one line for each spell of a kind of failure.
type watchFailures struct {
	server string

	mu   sync.Mutex
	last map[string]time.Time
}

func (w *watchFailures) of(resource string) func(error) {
	return func(err error) {
		switch {
		case apierrors.IsForbidden(err):
			if w.begins(resource) {
				slog.Error("The proxy half may not list and watch "+resource+", so Services are not kept up to date. On the node's own identity, "+
					"run: kubectl apply -f deploy/node-rbac.yaml. Otherwise bind its user to the ClusterRole system:node-proxier", "err", err)
			}
		case apierrors.IsUnauthorized(err):
			if w.begins("credentials") {
				slog.Error("The API server does not accept the proxy half's credentials", "server", w.server, "err", err)
			}
		case w.begins("connection"):
			slog.Info("The proxy half waits for the API server; Service rules stay as they are", "server", w.server, "err", err)
		}
	}
}

// begins records a failure, and reports whether it is the first for a minute.
func (w *watchFailures) begins(kind string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	quiet := time.Since(w.last[kind])
	w.last[kind] = time.Now()
	return quiet > time.Minute
}
