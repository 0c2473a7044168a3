package main

import (
	"context"
	"log/slog"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"keelson/agent"
	"keelson/agent/config"
	"keelson/agent/node"
	"keelson/internal/writes"
	"keelson/network/proxy"
	"keelson/systemd"
)

// runNode runs the kubelet half, and the proxy half if it is asked for, until
// ctx ends or one of them fails.
func runNode(ctx context.Context, cfg *config.Config) error {
	failures := writes.New()
	ctx = writes.With(ctx, failures)
	var halves []func(context.Context) error
	var other agent.Proxy
	var kubelet *agent.Agent
	var supervised []systemd.Half
	if cfg.ProxyConfig != "" || cfg.ProxyMode != "" {
		options := proxy.Options{ConfigFile: cfg.ProxyConfig, Mode: cfg.ProxyMode, NodeName: cfg.NodeName, NodeIPs: cfg.NodeIPs}
		if cfg.Kubeconfig != "" {
			options.Connection = func() *rest.Config { return kubelet.Connection() }
		}
		half, err := proxy.New(options)
		if err != nil {
			return err
		}
		halves, other, supervised = append(halves, half.Run), half, append(supervised, half)
	}
	kubelet, err := agent.New(cfg, other, failures)
	if err != nil {
		return err
	}
	halves = append(halves, kubelet.Run)
	// Only now, so that a start which fails on its input leaves the kernel as it was.
	if err := node.TuneKernel("/proc/sys", cfg.ProtectKernelDefaults); err != nil {
		return err
	}
	setProcessLimits(*cfg.OOMScoreAdj, cfg.MaxOpenFiles)

	group, ctx := errgroup.WithContext(ctx)
	for _, half := range halves {
		group.Go(func() error { return half(ctx) })
	}
	// Not waiting for the API server: it may be one of this node's static pods.
	go systemd.Supervise(ctx, append([]systemd.Half{kubelet}, supervised...)...)
	<-ctx.Done()
	slog.Info("Stopping Keelson; pods keep running")
	return group.Wait()
}
