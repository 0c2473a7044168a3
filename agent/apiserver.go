package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"

	"keelson/agent/config"
	"keelson/agent/credentials"
	"keelson/agent/offline"
	"keelson/agent/pod"
	"keelson/internal/kube"
)

// heardMarker exists once the API server has answered in this boot. A reboot clears its folder.
const heardMarker = "/run/keelson-api-heard"

// connect returns the node's credentials and a client that uses them. Both are nil without a kubeconfig.
func connect(cfg *config.Config, metrics *prometheus.Registry) (*credentials.Client, *kube.Client, error) {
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
	identity, err := credentials.NewClient(cfg, metrics)
	if err != nil {
		return nil, nil, err
	}
	connection := identity.Connection()
	connection.QPS, connection.Burst, connection.ContentType = float32(*cfg.KubeAPIQPS), int(cfg.KubeAPIBurst), cfg.ContentType
	client, err := kube.New(connection)
	if err != nil {
		return nil, nil, fmt.Errorf("kubeconfig %s: %w", cfg.Kubeconfig, err)
	}
	return identity, client, nil
}

// offlineCopy has both halves keep what they read from the API server, and returns the loop that writes it to disk.
// Without --offline-restart the loop removes an earlier copy. Nothing may use the client before this.
func offlineCopy(cfg *config.Config, client *kube.Client, proxy Proxy, pool *pod.Pool) (loop, error) {
	dir := filepath.Join(cfg.RootDir, offline.Folder)
	if !cfg.OfflineRestart {
		return func(context.Context) error {
			if err := os.RemoveAll(dir); err != nil {
				slog.Warn("Cannot remove what --offline-restart kept, which may hold Secrets", "err", err)
			}
			return nil
		}, nil
	}
	if client == nil {
		return nil, errors.New("--offline-restart needs --kubeconfig: static pods restart without it")
	}
	store, err := offline.New(dir, heardMarker)
	if err != nil {
		return nil, fmt.Errorf("--offline-restart: %w", err)
	}
	client.UseOfflineStores(store.Open)
	if proxy != nil {
		proxy.UseOfflineStores(store.Open, pool.Pods)
	}
	return func(ctx context.Context) error { return store.Run(ctx, pool.Synced()) }, nil
}
