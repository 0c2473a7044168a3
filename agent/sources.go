package agent

import (
	"context"
	"net/http"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/staticpod"
	"keelson/internal/kube"
	"keelson/internal/wake"
)

// staticPods joins the manifests and their mirror pods, for the pool.
type staticPods struct {
	*staticpod.Manifests
	mirrors *staticpod.Mirrors
}

func (s staticPods) Mirror(static, mirrors []*v1.Pod) {
	s.SetMirrors(mirrors)
	s.mirrors.Set(static, mirrors)
}

// staticPods does not list the loop that reads the manifests: that needs the runtime, so podLoop runs it.
func (b *builder) staticPods() staticPods {
	cfg, mirrors := b.cfg, staticpod.NewMirrors(b.client, b.node.Current)
	b.run(mirrors.Run)
	return staticPods{staticpod.NewManifests(staticpod.Options{
		NodeName: cfg.NodeName, RootDir: cfg.RootDir, DryRunMirror: mirrors.DryRun,
		Path: cfg.StaticPodPath, FileInterval: cfg.FileCheckFrequency.Duration,
		URL: cfg.StaticPodURL, Header: http.Header(cfg.StaticPodURLHeader), URLInterval: cfg.HTTPCheckFrequency.Duration,
		ListSandboxes: func(ctx context.Context) ([]*rt.PodSandbox, error) {
			reply, err := b.runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
			return reply.GetItems(), err
		},
	}, b.pool.SetStatic), mirrors}
}

// watchAPIPods feeds the pool the pods that are bound to this node.
func (b *builder) watchAPIPods() {
	if b.client == nil {
		b.pool.APISynced()
		return
	}
	store := b.client.OfflineStore("pods")
	pods := kube.NewCache(b.client.Pods(""), kube.CacheOptions[*v1.Pod]{
		FieldSelector: fields.OneTermEqualSelector("spec.nodeName", b.cfg.NodeName).String(),
		OnChange:      b.detectKubeProxy(b.pool.APIChanged),
		OfflineStore:  store,
	})
	b.run(pods.Run, func(ctx context.Context) error {
		// Admission needs the Node's labels and taints.
		if !wake.Await(ctx, pods.Synced()) || !wake.Await(ctx, b.node.Synced()) {
			return nil
		}
		if store != nil && store.Offline() {
			b.pool.APIRestored()
		}
		if wake.Await(ctx, pods.Listed()) {
			b.follower.Ensure(ctx)
			b.pool.APISynced()
		}
		return nil
	})
}
