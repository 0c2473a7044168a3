package proxy

import (
	"context"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/follower"
	"keelson/internal/wake"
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
	metrics.registry.MustRegister(p.options.Release.BuildInfo())
	p.client.RegisterMetrics(metrics.registry)
	failures := writes.From(ctx)
	if failures != nil {
		metrics.registry.MustRegister(failures)
	}
	cluster := newClusterState(p.options, p.config, active.name, status, metrics)
	p.client.UseOfflineStores(p.openStore)
	cluster.offline.store = p.client.OfflineStore("endpointslices")
	p.state.Store(&runState{active, cluster, failures})
	flows := conntrack.NewCleaner(metrics.cleaned)
	events := newConflictEvents(cluster)
	loop := &syncer{
		mode: active.withFirewall(), config: p.config, cluster: cluster, metrics: metrics,
		status: status, nodePorts: health.NewNodePorts(status), flows: flows, step: &p.step,
		removeLeftovers: func(ctx context.Context) error { return removeLeftovers(ctx, active) },
		freeMemory:      func() { go debug.FreeOSMemory() },
		onConflict:      events.add, hasBackends: hasBackends, installedFrontends: installedFrontends,
		checkpointFile: p.checkpointFile, healthRestored: wake.NewLatch(), firstSync: wake.NewLatch(),
	}
	// With a file or kube-proxy's flags, an empty clusterCIDR stays empty, as in kube-proxy.
	unconfigured := p.options.ConfigFile == "" && !p.standalone
	if unconfigured {
		loop.defaultPodCIDRs = func(node nodeInfo) []netip.Prefix { return node.defaultPodCIDRs(p.podsInNodeCIDRs.Load()) }
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		<-loop.healthRestored.Done() // so that a load balancer's check waits a moment instead of failing
		return p.serve(ctx, p.config.HealthzAddress, healthz, healthRoutes(status, metrics))
	})
	group.Go(func() error { return p.serve(ctx, p.config.MetricsAddress, nil, p.metricsRoutes(active, metrics)) })
	var release *follower.Follower
	if p.options.Follower != nil {
		release = p.options.Follower()
	} else if p.options.Release != nil {
		release = follower.New(p.client, p.options.Release, "")
		group.Go(func() error { return release.Run(ctx) })
	}
	group.Go(func() error { return cluster.watch(ctx, p.client, release, unconfigured) })
	group.Go(func() error { return cluster.followGates(ctx) })
	group.Go(func() error { return cluster.recordStarting(ctx, p.client) })
	group.Go(func() error { return cluster.syncLocalPods(ctx, p.pods) })
	group.Go(func() error { return events.Run(ctx, p.client) })
	group.Go(func() error { return p.afterFirstSync(ctx, active, loop.firstSync) })
	group.Go(func() error { return p.watchConfig(ctx, p.config) })
	group.Go(func() error { return flows.Run(ctx) })
	group.Go(func() error { return loop.Run(ctx) })
	return group.Wait()
}

// afterFirstSync applies the conntrack sysctls. They may not exist earlier, since the first rules load the module.
func (p *Proxy) afterFirstSync(ctx context.Context, active mode, firstSync *wake.Latch) error {
	if !firstSync.Wait(ctx) {
		return nil
	}
	slog.Info("Service rules are in place", "mode", active.name)
	retryWrite(ctx, kernelWrite(sysctlsKind, ""), slowBackoff(), func() error {
		defer p.synced.Open()
		return p.config.Conntrack.Apply("/")
	})
	return nil
}

// The kinds of the proxy half's writes to the kernel.
const (
	rulesKind     = "Service rules"
	repairKind    = "repair of Service rules"
	leftoversKind = "removal of old Service rules"
	sysctlsKind   = "conntrack settings"
	portKind      = "proxy port"
)

func kernelWrite(kind, object string) writes.Write {
	return writes.Write{Target: writes.Kernel, Kind: kind, Object: object}
}

// slowBackoff is for background work that no client waits for.
func slowBackoff() wait.Backoff { return wake.Backoff(time.Second, time.Minute) }

// retryWrite calls try until it succeeds or ctx ends, and reports each result.
func retryWrite(ctx context.Context, w writes.Write, backoff wait.Backoff, try func() error) {
	for {
		err := try()
		if writes.Report(ctx, w, err); err == nil || !wake.Sleep(ctx, backoff.Step(), nil) {
			return
		}
	}
}
