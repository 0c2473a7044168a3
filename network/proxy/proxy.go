// Package proxy owns the proxy half: it follows Services and EndpointSlices,
// and keeps the kernel's rules in step with them through one back end.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"keelson/internal/kube"
	"keelson/internal/writes"
	"keelson/network/proxy/config"
	"keelson/network/proxy/conntrack"
	"keelson/network/proxy/ebpf"
	"keelson/network/proxy/health"
)

// Options say how to run the proxy half beside the kubelet half.
type Options struct {
	// ConfigFile is a KubeProxyConfiguration. Without one, the defaults apply.
	ConfigFile string
	// Mode, if set, overrides the configuration's.
	Mode     string
	NodeName string
	// Connection, if set, returns the kubelet half's, which is shared if the
	// configuration names no kubeconfig. It is not called before Run.
	Connection func() *rest.Config
	// NodeIPs, if set, are used in place of the Node's addresses.
	NodeIPs []netip.Addr
}

// A Proxy implements Services on one node.
type Proxy struct {
	config  *config.Config
	options Options
	client  *kube.Client // nil until Run if the connection is shared
	synced  chan struct{}
	// working is nil until Run has chosen a mode.
	working atomic.Pointer[working]
	exempt  ebpf.Exemptions
	work    progress
	keeping keeping
	// standalone is set if the half has the process to itself, and stands in for kube-proxy.
	standalone bool
	// mayHook is as the kubelet half was told at the start.
	mayHook         bool
	yielder         *yielder
	markSynced      func()
	podsInNodeCIDRs atomic.Bool
	answersFile     string
}

// New reads and checks the configuration. It makes no request and changes nothing.
func New(options Options) (*Proxy, error) {
	cfg, err := config.Load(options.ConfigFile)
	if err != nil {
		return nil, err
	}
	return newProxy(cfg, options, false)
}

// NewStandalone is New for a process that runs only the proxy half, in place of kube-proxy.
func NewStandalone(cfg *config.Config, nodeName string) (*Proxy, error) {
	return newProxy(cfg, Options{NodeName: nodeName, ConfigFile: cfg.File}, true)
}

func newProxy(cfg *config.Config, options Options, standalone bool) (*Proxy, error) {
	synced := make(chan struct{})
	p := &Proxy{
		options: options, standalone: standalone, mayHook: cmp.Or(options.Mode, cfg.Mode) == ebpfMode, answersFile: answersFile,
		synced: synced, markSynced: sync.OnceFunc(func() { close(synced) }), yielder: newYielder(),
	}
	if err := p.use(cfg); err != nil {
		return nil, err
	}
	return p, nil
}

// prepare completes and checks a configuration. It returns no client if the connection is shared.
func (p *Proxy) prepare(cfg *config.Config) (*kube.Client, error) {
	cfg.Mode = cmp.Or(p.options.Mode, cfg.Mode)
	if err := checkMode(cfg.Mode); err != nil || p.sharesConnection(cfg) {
		return nil, err
	}
	return p.connect(cfg)
}

func (p *Proxy) use(cfg *config.Config) (err error) {
	if p.client, err = p.prepare(cfg); err != nil {
		return err
	}
	p.config = cfg
	for _, warning := range cfg.Warnings {
		slog.Warn(warning)
	}
	return nil
}

// Synced is closed once the rules for all Services are first in place, or are left to kube-proxy.
func (p *Proxy) Synced() <-chan struct{} { return p.synced }

// MayHookSockets reports whether the mode may put a socket hook on other network namespaces than the node's.
func (p *Proxy) MayHookSockets() bool { return p.mayHook }

// Exempt keeps the socket hook from the network namespace at a path, whether the
// hook is installed already or only later.
func (p *Proxy) Exempt(namespace string) error {
	_, err := ebpf.Exempt(ebpf.Options{Exemptions: &p.exempt}, namespace)
	return err
}

// Yield has the proxy half leave Services to kube-proxy, or take them back. It does not block.
func (p *Proxy) Yield(kubeProxyRuns bool) { p.yielder.set(kubeProxyRuns) }

// Run serves Services until ctx ends, and then leaves the kernel as it is.
func (p *Proxy) Run(ctx context.Context) error {
	for {
		err := p.yielder.run(ctx, p.run, func(ctx context.Context) error {
			p.working.Store(nil)
			p.markSynced() // the node's readiness does not depend on kube-proxy
			return standBy(ctx, p.config.MetricsAddress)
		})
		if ctx.Err() != nil {
			return nil
		}
		// Alone, it exits as kube-proxy does. The kubelet half must be there from the start to exempt pods from the hook.
		change, changed := errors.AsType[configChange](err)
		if !changed || p.standalone || change.next.Mode == ebpfMode && !p.mayHook {
			return err
		}
		slog.Info("The proxy half starts again, since its configuration file has changed")
		if err := p.use(change.next); err != nil {
			return err
		}
	}
}

func (p *Proxy) run(ctx context.Context) error {
	active, err := chooseMode(ctx, p.config.Mode)
	if err != nil {
		return err
	}
	if active.name == ebpfMode {
		active = hookMode(ebpfMode, ebpf.Options{Exemptions: &p.exempt})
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
	cluster := newCluster(p.options, p.config, active.name, status, metrics)
	p.client.UseOfflineStores(p.keeping.shelves)
	cluster.recalled.shelf = p.client.OfflineStore("endpointslices")
	p.working.Store(&working{active, cluster, failures})
	flows := conntrack.NewCleaner(metrics.cleaned)
	events, inPlace := newConflictEvents(p.options.NodeName, cluster.conflictLasts), make(chan struct{})
	loop := &syncer{
		mode: active.withFirewall(), config: p.config, cluster: cluster, metrics: metrics,
		status: status, nodePorts: health.NewNodePorts(status), flows: flows, work: &p.work,
		onFirstSync:     func() { close(inPlace) },
		removeLeftovers: func(ctx context.Context) error { return removeLeftovers(ctx, active) },
		freeMemory:      func() { go debug.FreeOSMemory() },
		onConflict:      events.add, serves: stillServes, installed: installed, answersFile: p.answersFile, restored: make(chan struct{}),
	}
	// A file, or kube-proxy's flags, mean what they mean to kube-proxy, also where they name no range.
	unconfigured := p.options.ConfigFile == "" && !p.standalone
	if unconfigured {
		loop.usualPodCIDRs = func(node nodeFacts) []netip.Prefix { return node.usualPodCIDRs(p.podsInNodeCIDRs.Load()) }
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		<-loop.restored // a load balancer waits a moment, and gets no false answer
		return p.serve(ctx, p.config.HealthzAddress, healthz, healthRoutes(status, metrics))
	})
	group.Go(func() error { return p.serve(ctx, p.config.MetricsAddress, nil, p.metricsRoutes(active, metrics)) })
	group.Go(func() error { return cluster.follow(ctx, p.client, unconfigured) })
	group.Go(func() error { return cluster.announce(ctx, p.client) })
	group.Go(func() error { return cluster.followLocalPods(ctx, p.keeping.pods) })
	group.Go(func() error { return events.Run(ctx, p.client) })
	group.Go(func() error { return p.afterFirstSync(ctx, active, inPlace) })
	group.Go(func() error { return p.watchConfig(ctx, p.config) })
	group.Go(func() error { return flows.Run(ctx) })
	group.Go(func() error { return loop.Run(ctx) })
	return group.Wait()
}

// afterFirstSync applies the conntrack settings. Not sooner: the first rules are what loads the module.
func (p *Proxy) afterFirstSync(ctx context.Context, active mode, inPlace <-chan struct{}) error {
	select {
	case <-ctx.Done():
		return nil
	case <-inPlace:
	}
	slog.Info("Service rules are in place", "mode", active.name)
	keepTrying(ctx, toKernel(sysctlsKind, ""), func() error {
		defer p.markSynced()
		return p.config.Conntrack.Apply("/")
	})
	return nil
}

func (p *Proxy) sharesConnection(cfg *config.Config) bool {
	return cfg.Kubeconfig == "" && p.options.Connection != nil
}

func (p *Proxy) connect(cfg *config.Config) (_ *kube.Client, err error) {
	connection := &rest.Config{}
	if p.sharesConnection(cfg) {
		connection = p.options.Connection()
	} else if cfg.Kubeconfig != "" {
		if connection, err = kube.LoadConfig(cfg.Kubeconfig); err != nil {
			return nil, fmt.Errorf("proxy half: %w", err)
		}
	} else if cfg.Master == "" {
		if connection, err = rest.InClusterConfig(); err != nil {
			return nil, fmt.Errorf("the proxy half has no kubeconfig (clientConnection.kubeconfig or --kubeconfig): %w", err)
		}
	}
	connection.Host = cmp.Or(cfg.Master, connection.Host)
	connection.ContentType, connection.QPS, connection.Burst = cfg.ContentType, cfg.QPS, cfg.Burst
	return kube.New(connection)
}
