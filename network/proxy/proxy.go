// Package proxy owns the proxy half, which replaces kube-proxy. It watches Services, EndpointSlices and the Node, and
// keeps the kernel's rules in sync with them through one back end. run.go lists its parts, and sync.go holds the loop,
// which is the counterpart of the proxier's syncProxyRules.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"keelson/internal/follower"
	"keelson/internal/kube"
	"keelson/internal/version"
	"keelson/internal/wake"
	"keelson/network/proxy/config"
	"keelson/network/proxy/ebpf"
)

// Options say how to run the proxy half beside the kubelet half.
type Options struct {
	// ConfigFile is a KubeProxyConfiguration. Without one, the defaults apply.
	ConfigFile string
	// Mode, if set, overrides the configuration's.
	Mode     string
	NodeName string
	// Connection, if set, returns the kubelet half's connection to the API server. It is used if the configuration
	// names no kubeconfig, and is not called before Run.
	Connection func() *rest.Config
	// NodeIPs, if set, are used in place of the Node's addresses.
	NodeIPs []netip.Addr
	// Release is the release that the process behaves as.
	Release *version.Current
	// Follower, if set, returns what keeps Release in step with the API server. It is not called before Run. Without
	// it, the proxy half follows its own API server.
	Follower func() *follower.Follower
	// KubeletGates are the kubelet half's featureGates, which do not apply here.
	KubeletGates map[string]bool
	// flags are for /flagz.
	flags map[string]string
}

// A Proxy implements Services on one node.
type Proxy struct {
	config  *config.Config
	options Options
	client  *kube.Client // nil until Run if the connection is shared
	synced  *wake.Latch
	// state is nil until Run has chosen a mode, and while kube-proxy serves the node.
	state      atomic.Pointer[runState]
	exemptions ebpf.Exemptions
	step       stepTimer
	// openStore and pods are nil unless the proxy may start without an API server.
	openStore func(name string) kube.OfflineStore
	pods      func() []*v1.Pod
	// standalone is set if the half has the process to itself, and stands in for kube-proxy.
	standalone bool
	// mayHook is whether the mode was ebpf at the start. The kubelet half reads it only once.
	mayHook         bool
	yielder         *yielder
	podsInNodeCIDRs atomic.Bool
	checkpointFile  string
	started         time.Time
}

// New reads and checks the configuration. It makes no request and changes nothing.
func New(options Options) (*Proxy, error) {
	cfg, err := config.LoadInMode(options.ConfigFile, options.Mode)
	if err != nil {
		return nil, err
	}
	options.flags = map[string]string{"config": options.ConfigFile, "proxy-mode": options.Mode, "hostname-override": options.NodeName}
	return newProxy(cfg, options, false)
}

// NewStandalone is New for a process that runs only the proxy half, in place of kube-proxy.
func NewStandalone(command *config.Command, nodeName string) (*Proxy, error) {
	return newProxy(command.Config, Options{NodeName: nodeName, ConfigFile: command.File, Release: command.Release, flags: command.Flags}, true)
}

func newProxy(cfg *config.Config, options Options, standalone bool) (*Proxy, error) {
	p := &Proxy{
		options: options, standalone: standalone, mayHook: cfg.Mode == ebpfMode, checkpointFile: checkpointPath,
		synced: wake.NewLatch(), yielder: newYielder(), started: time.Now(),
	}
	if err := p.setConfig(cfg); err != nil {
		return nil, err
	}
	return p, nil
}

// Synced is closed once the rules for all Services are first in place, or are left to kube-proxy.
func (p *Proxy) Synced() <-chan struct{} { return p.synced.Done() }

// MayHookSockets reports whether the mode may put a socket hook on other network namespaces than the node's.
func (p *Proxy) MayHookSockets() bool { return p.mayHook }

// Exempt turns the socket hook off in the network namespace at a path. It also holds for a hook that is installed
// later.
func (p *Proxy) Exempt(namespace string) error {
	return ebpf.Exempt(ebpf.Options{Exemptions: &p.exemptions}, namespace)
}

// Yield tells the proxy whether kube-proxy runs on the node, and so whether to stand by. It does not block.
func (p *Proxy) Yield(kubeProxyRuns bool) { p.yielder.set(kubeProxyRuns) }

// Run serves Services until ctx ends, and then leaves the kernel as it is.
func (p *Proxy) Run(ctx context.Context) error {
	for {
		err := p.yielder.run(ctx, p.run, func(ctx context.Context) error {
			p.state.Store(nil)
			p.synced.Open() // the node's readiness does not depend on kube-proxy
			return standBy(ctx, p.config.MetricsAddress)
		})
		if ctx.Err() != nil {
			return nil
		}
		// A standalone proxy exits on a change of its file, as kube-proxy does. A change to mode ebpf also needs a new
		// process, since the kubelet half must know of the hook from its start to exempt pods.
		change, changed := errors.AsType[configChange](err)
		if !changed || p.standalone || change.next.Mode == ebpfMode && !p.mayHook {
			return err
		}
		slog.Info("The proxy half starts again, since its configuration file has changed")
		if err := p.setConfig(change.next); err != nil {
			return err
		}
	}
}

// stuckAfter is far longer than writing the rules of the largest cluster takes.
const stuckAfter = 10 * time.Minute

// A stepTimer holds the time at which the sync loop's current step began, and nil between
// steps. That tells a hung loop from one that is idle or retrying.
type stepTimer struct{ began atomic.Pointer[time.Time] }

func (t *stepTimer) begin() (done func()) {
	t.began.Store(new(time.Now()))
	return func() { t.began.Store(nil) }
}

// Healthy fails only while one step of the sync loop hangs, which a restart may cure.
func (p *Proxy) Healthy() error {
	if began := p.step.began.Load(); began != nil && time.Since(*began) > stuckAfter {
		return fmt.Errorf("one change to Service rules has been under way for %s", time.Since(*began).Round(time.Second))
	}
	return nil
}

// Status returns the proxy half's part of the line that `systemctl status` shows.
func (p *Proxy) Status() string {
	if p.yielder.yielding.Load() {
		return "Services left to kube-proxy"
	}
	select {
	case <-p.Synced():
		return "serving Services"
	default:
		return "Service rules not yet in place"
	}
}
