package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/credentials"
	"keelson/agent/objects"
	"keelson/agent/offline"
	"keelson/cri"
	"keelson/internal/kube"
	"keelson/internal/writes"
)

// onlineMarker exists once the API server has answered in this boot. A reboot clears its folder.
const onlineMarker = "/run/keelson-api-heard"

// connect prepares the clients of the API server and the runtime. It makes no request.
func (a *Agent) connect(failures *writes.Failures) (err error) {
	cfg := a.cfg
	if err := a.apiClient(); err != nil {
		return err
	}
	if err := a.offlineCopy(); err != nil {
		return err
	}
	if a.runtime, err = cri.Dial(cfg.ContainerRuntimeEndpoint, cfg.ImageServiceEndpoint, cfg.RuntimeRequestTimeout.Duration); err != nil {
		return err
	}
	a.runtime.RegisterMetrics(a.metrics)
	source := v1.EventSource{Component: "kubelet", Host: cfg.NodeName}
	events := kube.NewEvents(a.client, source, float32(*cfg.EventRecordQPS), int(cfg.EventBurst), failures)
	a.events, a.objects = events, objects.New(a.client)
	a.run(events.Run, a.objects.Run)
	return nil
}

// apiClient builds the node's credentials and a client that uses them, if there is a kubeconfig.
func (a *Agent) apiClient() (err error) {
	cfg := a.cfg
	switch {
	case cfg.Kubeconfig != "":
	case cfg.BootstrapKubeconfig != "":
		return errors.New("--bootstrap-kubeconfig needs --kubeconfig, the path to write the node's own to")
	case cfg.ServerTLSBootstrap:
		return errors.New("serverTLSBootstrap needs --kubeconfig, for an API server to ask")
	default:
		slog.Info("There is no kubeconfig, so only static pods will run")
		return nil
	}
	if a.identity, err = credentials.NewClient(cfg, a.metrics); err != nil {
		return err
	}
	connection := a.Connection()
	connection.QPS, connection.Burst, connection.ContentType = float32(*cfg.KubeAPIQPS), int(cfg.KubeAPIBurst), cfg.ContentType
	if a.client, err = kube.New(connection); err != nil {
		return fmt.Errorf("kubeconfig %s: %w", cfg.Kubeconfig, err)
	}
	a.client.RegisterMetrics(a.metrics)
	a.run(a.identity.Run)
	return nil
}

// offlineCopy has both halves keep on disk what they read from the API server. Without --offline-restart it removes an
// earlier copy. Nothing may use the client before this.
func (a *Agent) offlineCopy() error {
	dir := filepath.Join(a.cfg.RootDir, offline.Folder)
	if !a.cfg.OfflineRestart {
		a.run(func(context.Context) error {
			if err := os.RemoveAll(dir); err != nil {
				slog.Warn("Cannot remove what --offline-restart kept, which may hold Secrets", "err", err)
			}
			return nil
		})
		return nil
	}
	if a.client == nil {
		return errors.New("--offline-restart needs --kubeconfig: static pods restart without it")
	}
	store, err := offline.New(dir, onlineMarker)
	if err != nil {
		return fmt.Errorf("--offline-restart: %w", err)
	}
	a.client.UseOfflineStores(store.Open)
	if a.proxy != nil {
		a.proxy.UseOfflineStores(store.Open, a.pool.Pods)
	}
	a.run(func(ctx context.Context) error { return store.Run(ctx, a.pool.Synced()) })
	return nil
}
