// Package network owns the proxy half: it follows Services and EndpointSlices,
// and keeps the kernel's rules in step with them through one back end.
package network

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime/debug"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"keelson/internal/kube"
	"keelson/network/config"
	"keelson/network/conntrack"
	"keelson/network/ebpf"
	"keelson/network/health"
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
}

// New reads and checks the configuration. It makes no request and changes nothing.
func New(options Options) (*Proxy, error) {
	cfg, err := config.Load(options.ConfigFile)
	if err != nil {
		return nil, err
	}
	return newProxy(cfg, options)
}

func newProxy(cfg *config.Config, options Options) (*Proxy, error) {
	cfg.Mode = cmp.Or(options.Mode, cfg.Mode)
	if err := checkMode(cfg.Mode); err != nil {
		return nil, err
	}
	p := &Proxy{config: cfg, options: options, synced: make(chan struct{})}
	if !p.sharesConnection() {
		if err := p.connect(); err != nil {
			return nil, err
		}
	}
	for _, warning := range cfg.Warnings {
		slog.Warn(warning)
	}
	return p, nil
}

// Synced is closed once the rules for all Services are first in place.
func (p *Proxy) Synced() <-chan struct{} { return p.synced }

// MayHookSockets reports whether the mode may put a socket hook on other network namespaces than the node's.
func (p *Proxy) MayHookSockets() bool { return p.config.Mode == ebpfMode || p.config.Mode == autoMode }

// Exempt keeps the socket hook from the network namespace at a path, whether the
// hook is installed already or only later.
func (p *Proxy) Exempt(namespace string) error {
	_, err := ebpf.Exempt(ebpf.Options{Exemptions: &p.exempt}, namespace)
	return err
}

// Run serves Services until ctx ends, and then leaves the kernel as it is.
func (p *Proxy) Run(ctx context.Context) error {
	if err := p.run(ctx); err != nil && ctx.Err() == nil {
		return err
	}
	return nil
}

func (p *Proxy) run(ctx context.Context) error {
	active, err := chooseMode(ctx, p.config.Mode)
	if err != nil {
		return err
	}
	if active.name == ebpfMode {
		active = hookMode(ebpfMode, ebpf.Options{Exemptions: &p.exempt})
	}
	if p.sharesConnection() {
		if err := p.connect(); err != nil {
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
	cluster := newCluster(p.options, p.config.BindAddress, status, metrics)
	p.client.KeepIn(p.keeping.shelves)
	cluster.recalled.shelf = p.client.Shelf("endpointslices")
	p.working.Store(&working{active, cluster})
	flows := conntrack.NewCleaner(metrics.cleaned)
	loop := &syncer{
		mode: active, config: p.config, cluster: cluster, metrics: metrics,
		status: status, nodePorts: health.NewNodePorts(status), flows: flows, work: &p.work,
		onFirstSync:     func() { p.firstSync(active) },
		removeLeftovers: func(ctx context.Context) error { return removeLeftovers(ctx, active) },
		freeMemory:      func() { go debug.FreeOSMemory() },
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return p.serve(ctx, p.config.HealthzAddress, healthz, healthRoutes(status, metrics)) })
	group.Go(func() error { return p.serve(ctx, p.config.MetricsAddress, nil, p.metricsRoutes(active, metrics)) })
	group.Go(func() error { return cluster.follow(ctx, p.client) })
	group.Go(func() error { return cluster.announce(ctx, p.client) })
	group.Go(func() error { return cluster.followLocalPods(ctx, p.keeping.pods) })
	group.Go(func() error { return flows.Run(ctx) })
	group.Go(func() error { return loop.Run(ctx) })
	return group.Wait()
}

func (p *Proxy) firstSync(active mode) {
	// Not before: the first rules are what loads the conntrack module.
	if err := p.config.Conntrack.Apply("/"); err != nil {
		slog.Warn("Cannot apply the conntrack settings", "err", err)
	}
	slog.Info("Service rules are in place", "mode", active.name)
	close(p.synced)
}

func (p *Proxy) sharesConnection() bool {
	return p.config.Kubeconfig == "" && p.options.Connection != nil
}

func (p *Proxy) connect() (err error) {
	connection := &rest.Config{}
	if p.sharesConnection() {
		connection = p.options.Connection()
	} else if p.config.Kubeconfig != "" {
		if connection, err = kube.LoadConfig(p.config.Kubeconfig); err != nil {
			return fmt.Errorf("proxy half: %w", err)
		}
	} else if p.config.Master == "" {
		if connection, err = rest.InClusterConfig(); err != nil {
			return fmt.Errorf("the proxy half has no kubeconfig (clientConnection.kubeconfig or --kubeconfig): %w", err)
		}
	}
	connection.Host = cmp.Or(p.config.Master, connection.Host)
	connection.ContentType, connection.QPS, connection.Burst = p.config.ContentType, p.config.QPS, p.config.Burst
	p.client, err = kube.New(connection)
	return err
}
