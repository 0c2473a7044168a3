// Package agent is the kubelet half of Keelson. It builds that half's parts, in the order that New
// shows, and holds the adapters between them. It decides nothing about a pod.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"

	"keelson/agent/cgroup"
	"keelson/agent/config"
	"keelson/agent/credentials"
	"keelson/agent/node"
	"keelson/agent/objects"
	"keelson/agent/pod"
	"keelson/cri"
	"keelson/internal/kube"
	"keelson/internal/writes"
)

// An Agent registers the node and runs its pods. It holds what most parts need, and the loops of all parts.
type Agent struct {
	cfg *config.Config
	// proxy is nil unless the proxy half runs too.
	proxy   Proxy
	metrics *prometheus.Registry
	// identity and client are nil on a node that runs static pods alone.
	identity *credentials.Client
	client   *kube.Client
	runtime  *cri.Client
	events   record.EventRecorder
	objects  *objects.Store
	node     *node.Node
	// pool can exist before the parts that its workers use, since it is given those when it runs.
	pool *pod.Pool

	// These two need the runtime's answers, so runPods sets them. cgroups is valid once cgroupsReady is closed.
	watcher      atomic.Pointer[cri.Watcher]
	cgroups      *cgroup.Tree
	cgroupsReady chan struct{}

	loops []loop
	// err is the error of the first part that could not be built.
	err error
}

// A loop works until its context ends, or until it fails.
type loop = func(context.Context) error

// New builds every part, and so checks all that can be checked without the runtime and the API server.
// proxy is nil unless the proxy half runs too. failures is the list that the context of Run carries.
//
// Each method that New calls builds one part, complete, and lists its loops. A part that cannot be built is nil and
// sets a.err, so New checks a.err before it builds parts that use earlier ones.
func New(cfg *config.Config, proxy Proxy, failures *writes.Failures) (*Agent, error) {
	a := &Agent{cfg: cfg, proxy: proxy, metrics: prometheus.NewRegistry(), pool: pod.NewPool(), cgroupsReady: make(chan struct{})}
	a.metrics.MustRegister(failures)
	if err := a.connect(failures); err != nil {
		return nil, err
	}
	if a.node = a.nodeAndNetwork(); a.err != nil {
		return nil, a.err
	}

	// What pods are made of.
	settings := a.podSettings()
	puller := a.imagePuller()
	userNamespaces := a.userNamespaces()
	devices := a.devicePlugins()
	claims := a.resourceClaims()
	if a.err != nil {
		return nil, a.err
	}
	resources, err := a.resourcePolicies(settings.Spec, devices)
	if err != nil {
		return nil, err
	}
	cluster, prober := a.cluster(), a.prober()
	volumes := a.volumes(puller, cluster, settings.Spec.Host.SELinux)
	a.servePlugins(devices, claims, volumes.CSI(), resources)

	// The pods.
	static := a.staticPods()
	deps := pod.Dependencies{
		Settings: settings, Runtime: a.runtime, Node: a.node, Cluster: cluster, Objects: a.objects, Manifests: static,
		Volumes: volumes, Images: puller, UserNamespaces: userNamespaces, Probes: prober, Logs: a.logRotator(),
		Resources: resources, Events: a.events, Metrics: pod.NewMetrics(a.metrics), Tracer: a.tracer(),
	}
	if claims != nil {
		deps.Claims = claims
	}
	if proxy != nil && proxy.MayHookSockets() {
		deps.SocketHook = proxy
	}
	a.run(func(ctx context.Context) error { return a.runPods(ctx, resources, static, deps) })
	a.watchAPIPods()

	// What watches the pods and the node.
	usage := a.stats(volumes)
	evictor := a.evictor(puller, usage)
	if a.err != nil {
		return nil, a.err
	}
	a.serve(usage, prober, a.diagnosis(evictor, failures))
	a.gracefulShutdown()
	return a, a.err
}

// run lists loops for Run to start.
func (a *Agent) run(loops ...loop) { a.loops = append(a.loops, loops...) }

// check records a part's error, unless an earlier part has failed.
func (a *Agent) check(err error) { a.err = cmp.Or(a.err, err) }

// Connection returns the way to the API server as this node, for the proxy half
// to share. It may be called only on a node that has a kubeconfig.
func (a *Agent) Connection() *rest.Config { return a.identity.Connection() }

// Run works until ctx ends or a part fails. Pods keep running afterwards.
func (a *Agent) Run(ctx context.Context) error {
	return errors.Join(runAll(ctx, a.loops...), a.runtime.Close())
}

// runAll runs loops side by side, and stops them all when one fails.
func runAll(ctx context.Context, loops ...loop) error {
	group, running := errgroup.WithContext(ctx)
	for _, run := range loops {
		group.Go(func() error { return run(running) })
	}
	if err := group.Wait(); ctx.Err() == nil || !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

// Status returns a few words for the service manager.
func (a *Agent) Status() string {
	state := "Ready"
	if c := node.Condition(a.node.Current(), v1.NodeReady); c.Status != v1.ConditionTrue {
		state = "NotReady (" + c.Message + ")"
	}
	select {
	case <-a.node.Synced():
	default:
		state += ", waiting for the API server"
	}
	return fmt.Sprintf("%s; pods: %d", state, len(a.pool.Active()))
}
