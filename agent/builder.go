package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/record"

	"keelson/agent/config"
	"keelson/agent/credentials"
	"keelson/agent/node"
	"keelson/agent/objects"
	"keelson/agent/offline"
	"keelson/agent/pod"
	"keelson/cri"
	"keelson/internal/follower"
	"keelson/internal/kube"
)

// onlineMarker exists once the API server has answered in this boot. A reboot clears its folder.
const onlineMarker = "/run/keelson-api-heard"

// A builder holds what most parts need. Its methods build one part each and list its loops, or adapt one part to another.
type builder struct {
	cfg *config.Config
	// proxy is nil unless the proxy half runs too.
	proxy   Proxy
	metrics *prometheus.Registry
	// identity, client and follower are nil on a node that runs static pods alone.
	identity *credentials.Client
	client   *kube.Client
	follower *follower.Follower
	runtime  *cri.Client
	events   record.EventRecorder
	objects  *objects.Store
	node     *node.Node
	// pool can exist before the parts that its workers use, since it is given those when it runs.
	pool    *pod.Pool
	cgroups *pendingCgroups
	loops   []loop
}

// run lists loops for Run to start.
func (b *builder) run(loops ...loop) { b.loops = append(b.loops, loops...) }

// apiClient returns the node's credentials and a client that uses them. Both are nil without a kubeconfig.
func (b *builder) apiClient() (*credentials.Client, *kube.Client, error) {
	cfg := b.cfg
	switch {
	case cfg.Kubeconfig != "":
	case cfg.BootstrapKubeconfig != "":
		return nil, nil, errors.New("--bootstrap-kubeconfig needs --kubeconfig, the path to write the node's own to")
	case cfg.ServerTLSBootstrap:
		return nil, nil, errors.New("serverTLSBootstrap needs --kubeconfig, for an API server to ask")
	default:
		slog.Info("There is no kubeconfig, so only static pods will run")
		return nil, nil, nil
	}
	identity, err := credentials.NewClient(cfg, b.metrics)
	if err != nil {
		return nil, nil, err
	}
	connection := identity.Connection()
	connection.QPS, connection.Burst, connection.ContentType = float32(*cfg.KubeAPIQPS), int(cfg.KubeAPIBurst), cfg.ContentType
	client, err := kube.New(connection)
	if err != nil {
		return nil, nil, fmt.Errorf("kubeconfig %s: %w", cfg.Kubeconfig, err)
	}
	client.RegisterMetrics(b.metrics)
	b.run(identity.Run)
	return identity, client, nil
}

// followControlPlane keeps the release of both halves in step with the API server's.
func (b *builder) followControlPlane() {
	b.metrics.MustRegister(b.cfg.Release.BuildInfo())
	if b.client != nil {
		b.follower = follower.New(b.client, b.cfg.Release, b.cfg.RootDir)
		b.run(b.follower.Run)
	}
}

// offlineCopy has both halves keep on disk what they read from the API server. Without --offline-restart it removes an
// earlier copy. Nothing may use the client before this.
func (b *builder) offlineCopy() error {
	dir := filepath.Join(b.cfg.RootDir, offline.Folder)
	if !b.cfg.OfflineRestart {
		b.run(func(context.Context) error {
			if err := os.RemoveAll(dir); err != nil {
				slog.Warn("Cannot remove what --offline-restart kept, which may hold Secrets", "err", err)
			}
			return nil
		})
		return nil
	}
	if b.client == nil {
		return errors.New("--offline-restart needs --kubeconfig: static pods restart without it")
	}
	store, err := offline.New(dir, onlineMarker)
	if err != nil {
		return fmt.Errorf("--offline-restart: %w", err)
	}
	b.client.UseOfflineStores(store.Open)
	if b.proxy != nil {
		b.proxy.UseOfflineStores(store.Open, b.pool.Pods)
	}
	b.run(func(ctx context.Context) error { return store.Run(ctx, b.pool.Synced()) })
	return nil
}
