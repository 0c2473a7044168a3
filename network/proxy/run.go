package proxy

import (
	"context"
	"log/slog"
	"net/netip"
	"runtime/debug"

	"golang.org/x/sync/errgroup"

	"keelson/internal/writes"
	"keelson/network/proxy/conntrack"
	"keelson/network/proxy/ebpf"
	"keelson/network/proxy/health"
)

// run builds the proxy's parts for the current configuration, and runs them until ctx ends, one of them fails, or the
// configuration file changes.
func (p *Proxy) run(ctx context.Context) error {
	active, err := chooseMode(ctx, p.config.Mode)
	if err != nil {
		return err
	}
	if active.name == ebpfMode {
		active = newEBPFMode(ebpfMode, ebpf.Options{Exemptions: &p.exemptions})
	}
	if p.client == nil {
		if p.client, err = p.connect(p.config); err != nil {
			return err
		}
	}
	healthz, err := claimHealthPort(ctx, p.config.HealthzAddress)
	if err != nil {
		return err
	}
	// Nodes with asymmetric routes set the sysctl by hand, to keep invalid packets from being dropped.
	if conntrack.IsLiberal("/") {
		p.config.Conntrack.TCPBeLiberal = true
	}
	status := health.NewStatus(2 * p.config.SyncPeriod(active.name))
	metrics := newMetrics(active.name)
	p.client.RegisterMetrics(metrics.registry)
	failures := writes.From(ctx)
	if failures != nil {
		metrics.registry.MustRegister(failures)
	}
	cluster := newClusterState(p.options, p.config, active.name, status, metrics)
	p.client.UseOfflineStores(p.offline.openStore)
	cluster.offline.store = p.client.OfflineStore("endpointslices")
	p.state.Store(&runState{active, cluster, failures})
	flows := conntrack.NewCleaner(metrics.cleaned)
	events, inPlace := newConflictEvents(p.options.NodeName, cluster.hasConflict), make(chan struct{})
	loop := &syncer{
		mode: active.withFirewall(), config: p.config, cluster: cluster, metrics: metrics,
		status: status, nodePorts: health.NewNodePorts(status), flows: flows, step: &p.step,
		onFirstSync:     func() { close(inPlace) },
		removeLeftovers: func(ctx context.Context) error { return removeLeftovers(ctx, active) },
		freeMemory:      func() { go debug.FreeOSMemory() },
		onConflict:      events.add, hasBackends: hasBackends, installedFrontends: installedFrontends,
		checkpointFile: p.checkpointFile, healthRestored: make(chan struct{}),
	}
	// With a file or kube-proxy's flags, an empty clusterCIDR stays empty, as in kube-proxy.
	unconfigured := p.options.ConfigFile == "" && !p.standalone
	if unconfigured {
		loop.defaultPodCIDRs = func(node nodeInfo) []netip.Prefix { return node.defaultPodCIDRs(p.podsInNodeCIDRs.Load()) }
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		<-loop.healthRestored // so that a load balancer's check waits a moment instead of failing
		return p.serve(ctx, p.config.HealthzAddress, healthz, healthRoutes(status, metrics))
	})
	group.Go(func() error { return p.serve(ctx, p.config.MetricsAddress, nil, p.metricsRoutes(active, metrics)) })
	group.Go(func() error { return cluster.watch(ctx, p.client, unconfigured) })
	group.Go(func() error { return cluster.recordStarting(ctx, p.client) })
	group.Go(func() error { return cluster.syncLocalPods(ctx, p.offline.pods) })
	group.Go(func() error { return events.Run(ctx, p.client) })
	group.Go(func() error { return p.afterFirstSync(ctx, active, inPlace) })
	group.Go(func() error { return p.watchConfig(ctx, p.config) })
	group.Go(func() error { return flows.Run(ctx) })
	group.Go(func() error { return loop.Run(ctx) })
	return group.Wait()
}

// afterFirstSync applies the conntrack sysctls. They may not exist earlier, since the first rules load the module.
func (p *Proxy) afterFirstSync(ctx context.Context, active mode, inPlace <-chan struct{}) error {
	select {
	case <-ctx.Done():
		return nil
	case <-inPlace:
	}
	slog.Info("Service rules are in place", "mode", active.name)
	retryWrite(ctx, kernelWrite(sysctlsKind, ""), slowBackoff(), func() error {
		defer p.markSynced()
		return p.config.Conntrack.Apply("/")
	})
	return nil
}
