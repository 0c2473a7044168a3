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

	"keelson/internal/kube"
	"keelson/network/proxy/service"
)

// follow keeps the cluster up to date until ctx ends. unconfigured says that nobody has told it the pods' range.
func (c *cluster) follow(ctx context.Context, client *kube.Client, unconfigured bool) error {
	const proxied = "!" + service.LabelProxyName + ",!" + v1.IsHeadlessService
	failures := &watchFailures{server: client.Host(), spells: map[string]spell{}}
	mirrors := []interface {
		Run(context.Context) error
		Synced() <-chan struct{}
	}{
		kube.NewCache(client.Services(""), kube.CacheOptions[*v1.Service]{
			LabelSelector: proxied, FieldSelector: "spec.clusterIP!=None",
			PassOn: true, OnChange: c.onService, OnError: failures.of("services"), OfflineStore: client.OfflineStore("services"),
		}),
		kube.NewCache(client.EndpointSlices(""), kube.CacheOptions[*discoveryv1.EndpointSlice]{
			LabelSelector: proxied,
			PassOn:        true, OnChange: c.onSlice, OnError: failures.of("endpointslices"), OfflineStore: c.recalled.shelf,
		}),
		kube.NewCache(client.Nodes(), kube.CacheOptions[*v1.Node]{
			FieldSelector: fields.OneTermEqualSelector("metadata.name", c.nodeName).String(),
			Trim:          func(node *v1.Node) { node.Status = v1.NodeStatus{Addresses: node.Status.Addresses} },
			OnChange:      c.onNode, OnError: failures.of("nodes"), OfflineStore: client.OfflineStore("proxy-node"),
		}),
	}
	var subnets kube.OfflineStore
	if unconfigured {
		subnets = client.OfflineStore("pod-subnets") // now, since a shelf that nobody has opened is soon removed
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
	// Before the first rules, or a restart would write them without the range for a moment.
	if markSynced := sync.OnceFunc(func() { close(c.synced) }); unconfigured {
		c.learnClusterCIDRs(ctx, func(ctx context.Context) (*v1.ConfigMap, error) {
			// kubeadm lets every node read this one.
			return client.ConfigMaps(metav1.NamespaceSystem).Get(ctx, "kubeadm-config", metav1.GetOptions{})
		}, subnets, markSynced)
	} else {
		markSynced()
	}
	return group.Wait()
}

// watchFailures logs one line for each spell of a kind of failure.
type watchFailures struct {
	server string

	mu     sync.Mutex
	spells map[string]spell
}

// A spell is a run of failures with less than a minute between them.
type spell struct {
	first, last time.Time
	told        bool
}

func (w *watchFailures) of(resource string) func(error) {
	return func(err error) {
		switch {
		case apierrors.IsForbidden(err):
			// An API server that has just started refuses everyone until it has read its roles.
			if w.lasted(resource, 5*time.Second) {
				slog.Error("The proxy half may not list and watch "+resource+", so Services are not kept up to date. On the node's own identity, "+
					"run: kubectl apply -f deploy/node-rbac.yaml. Otherwise bind its user to the ClusterRole system:node-proxier", "err", err)
			}
		case apierrors.IsUnauthorized(err):
			if w.lasted("credentials", 0) {
				slog.Error("The API server does not accept the proxy half's credentials", "server", w.server, "err", err)
			}
		case w.lasted("connection", 0):
			slog.Info("The proxy half waits for the API server; Service rules stay as they are", "server", w.server, "err", err)
		}
	}
}

// lasted records a failure, and reports, once for each spell, that the spell has lasted so long.
func (w *watchFailures) lasted(kind string, long time.Duration) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	now, s := time.Now(), w.spells[kind]
	if now.Sub(s.last) > time.Minute {
		s = spell{first: now}
	}
	news := !s.told && now.Sub(s.first) >= long
	w.spells[kind] = spell{s.first, now, s.told || news}
	return news
}
