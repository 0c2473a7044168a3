package proxy

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"keelson/internal/kube"
	"keelson/network/proxy/service"
)

// watch keeps the state up to date until ctx ends. If unconfigured, it also reads the pod subnet from kubeadm's
// ConfigMap.
func (c *clusterState) watch(ctx context.Context, client *kube.Client, unconfigured bool) error {
	const proxied = "!" + service.LabelProxyName + ",!" + v1.IsHeadlessService
	failures := &watchFailures{server: client.Host(), streaks: map[string]streak{}}
	caches := []interface {
		Run(context.Context) error
		Synced() <-chan struct{}
	}{
		kube.NewCache(client.Services(""), kube.CacheOptions[*v1.Service]{
			LabelSelector: proxied, FieldSelector: "spec.clusterIP!=None",
			VersionsOnly: true, OnChange: c.onService, OnError: failures.of("services"), OfflineStore: client.OfflineStore("services"),
		}),
		kube.NewCache(client.EndpointSlices(""), kube.CacheOptions[*discoveryv1.EndpointSlice]{
			LabelSelector: proxied,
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
	// The subnet must be known before the first sync, or a restart would briefly write rules without it.
	if markSynced := sync.OnceFunc(func() { close(c.synced) }); unconfigured {
		c.fetchClusterCIDRs(ctx, func(ctx context.Context) (*v1.ConfigMap, error) {
			// kubeadm lets every node read this one.
			return client.ConfigMaps(metav1.NamespaceSystem).Get(ctx, "kubeadm-config", metav1.GetOptions{})
		}, subnets, markSynced)
	} else {
		markSynced()
	}
	return group.Wait()
}
