package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/offline"
)

// heardMarker is where a reboot clears it.
const heardMarker = "/run/keelson-api-heard"

// wireOffline must come before anything that uses the client.
func (a *Agent) wireOffline() error {
	dir := filepath.Join(a.cfg.RootDir, offline.Folder)
	if !a.cfg.OfflineRestart {
		a.parts = append(a.parts, func(context.Context) error {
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
	store, err := offline.New(dir, heardMarker)
	if err != nil {
		return fmt.Errorf("--offline-restart: %w", err)
	}
	a.client.UseOfflineStores(store.Open)
	if a.proxy != nil {
		a.proxy.UseOfflineStores(store.Open, func() []*v1.Pod { return a.pods.pool.Pods() })
	}
	a.parts = append(a.parts, func(ctx context.Context) error { return store.Run(ctx, a.pods.pool.Settled()) })
	return nil
}
