package proxy

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"keelson/internal/follower"
	"keelson/internal/kube"
	"keelson/network/proxy/service"
)

// watch keeps the state up to date until ctx ends. If unconfigured, it also reads the pod subnet from kubeadm's
// ConfigMap.
func (c *clusterState) watch(ctx context.Context, client *kube.Client, release *follower.Follower, unconfigured bool) error {
	const proxied = "!" + service.LabelProxyName
	failures := &watchFailures{server: client.Host(), streaks: map[string]streak{}}
	services := client.OfflineStore("services")
	caches := []interface {
		Run(context.Context) error
		Synced() <-chan struct{}
	}{
		kube.NewCache(client.Services(""), kube.CacheOptions[*v1.Service]{
			LabelSelector: proxied, FieldSelector: "spec.clusterIP!=None",
			VersionsOnly: true, OnChange: c.onService, OnError: failures.of("services"), OfflineStore: services,
		}),
		kube.NewCache(client.EndpointSlices(""), kube.CacheOptions[*discoveryv1.EndpointSlice]{
			LabelSelector: proxied + ",!" + v1.IsHeadlessService,
			VersionsOnly:  true, OnChange: c.onSlice, OnError: failures.of("endpointslices"), OfflineStore: c.offline.store,
		}),
		kube.NewCache(client.Nodes(), kube.CacheOptions[*v1.Node]{
			FieldSelector: fields.OneTermEqualSelector("metadata.name", c.nodeName).String(),
			Trim:          func(node *v1.Node) { node.Status = v1.NodeStatus{Addresses: node.Status.Addresses} },
			OnChange:      c.onNode, OnError: failures.of("nodes"), OfflineStore: client.OfflineStore("proxy-node"),
		}),
	}
	var subnets kube.OfflineStore
	if unconfigured {
		subnets = client.OfflineStore("pod-subnets") // opened early, since a store that is not opened is soon deleted
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, resource := range caches {
		group.Go(func() error { return resource.Run(ctx) })
	}
	for _, resource := range caches {
		select {
		case <-resource.Synced():
		case <-ctx.Done():
			return group.Wait()
		}
	}
	// A first sync as an older release would briefly remove the rules of a Service that only a newer one serves.
	if services == nil || !services.Offline() {
		release.Ensure(ctx)
		c.mu.Lock()
		c.applyGates()
		c.mu.Unlock()
	}
	// The subnet must be known before the first sync, or a restart would briefly write rules without it.
	if unconfigured {
		c.fetchClusterCIDRs(ctx, func(ctx context.Context) (*v1.ConfigMap, error) {
			// kubeadm lets every node read this one.
			return client.ConfigMaps(metav1.NamespaceSystem).Get(ctx, "kubeadm-config", metav1.GetOptions{})
		}, subnets, c.synced.Open)
	} else {
		c.synced.Open()
	}
	return group.Wait()
}

// watchFailures logs one line for each streak of list or watch failures of one kind.
type watchFailures struct {
	server string

	mu      sync.Mutex
	streaks map[string]streak
}

// A streak is a series of failures that are at most a minute apart.
type streak struct {
	first, last time.Time
	logged      bool
}

func (w *watchFailures) of(resource string) func(error) {
	return func(err error) {
		switch {
		case apierrors.IsForbidden(err):
			// An API server that has just started refuses everyone until it has read its roles.
			if w.shouldLog(resource, 5*time.Second) {
				slog.Error("The proxy half may not list and watch "+resource+", so Services are not kept up to date. On the node's own identity, "+
					"run: kubectl apply -f deploy/node-rbac.yaml. Otherwise bind its user to the ClusterRole system:node-proxier", "err", err)
			}
		case apierrors.IsUnauthorized(err):
			if w.shouldLog("credentials", 0) {
				slog.Error("The API server does not accept the proxy half's credentials", "server", w.server, "err", err)
			}
		case w.shouldLog("connection", 0):
			slog.Info("The proxy half waits for the API server; Service rules stay as they are", "server", w.server, "err", err)
		}
	}
}

// shouldLog records a failure. It returns true once for each streak, when that has lasted for the given time.
func (w *watchFailures) shouldLog(kind string, after time.Duration) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	now, s := time.Now(), w.streaks[kind]
	if now.Sub(s.last) > time.Minute {
		s = streak{first: now}
	}
	due := !s.logged && now.Sub(s.first) >= after
	w.streaks[kind] = streak{s.first, now, s.logged || due}
	return due
}
