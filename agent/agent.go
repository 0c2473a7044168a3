// Package agent is the kubelet half of Keelson. It builds that half's parts, in the order that New
// shows, and holds the adapters between them. It decides nothing about a pod.
package agent

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"

	"keelson/agent/config"
	"keelson/agent/credentials"
	"keelson/agent/node"
	"keelson/agent/objects"
	"keelson/agent/pod"
	"keelson/cri"
	"keelson/internal/kube"
	"keelson/internal/writes"
)

// An Agent registers the node and runs its pods.
type Agent struct {
	// identity is nil without a kubeconfig.
	identity *credentials.Client
	runtime  *cri.Client
	node     *node.Node
	pods     *podLoop
	loops    []loop
}

// A loop works until its context ends, or until it fails.
type loop = func(context.Context) error

// A builder holds what most parts need. Each of its methods returns one part, complete,
// and lists that part's loops.
type builder struct {
	cfg *config.Config
	// proxy is nil unless the proxy half runs too.
	proxy   Proxy
	metrics *prometheus.Registry
	// client is nil on a node that runs static pods alone.
	client      *kube.Client
	runtime     *cri.Client
	callTimeout time.Duration
	events      record.EventRecorder
	objects     *objects.Store
	// pool can exist before the parts that its workers use, since it is given those when it runs.
	pool    *pod.Pool
	cgroups *pendingCgroups
	loops   []loop
}

// New builds every part, and so checks all that can be checked without the runtime and the API server.
// proxy is nil unless the proxy half runs too. failures is the list that the context of Run carries.
func New(cfg *config.Config, proxy Proxy, failures *writes.Failures) (*Agent, error) {
	b, identity, err := newBuilder(cfg, proxy)
	if err != nil {
		return nil, err
	}
	b.metrics.MustRegister(failures)
	n, err := b.nodeAndNetwork()
	if err != nil {
		return nil, err
	}

	// What pods are made of.
	settings, err := b.podSettings(n)
	if err != nil {
		return nil, err
	}
	puller, err := b.imagePuller()
	if err != nil {
		return nil, err
	}
	userNamespaces, err := b.userNamespaces()
	if err != nil {
		return nil, err
	}
	rotator, err := b.logRotator()
	if err != nil {
		return nil, err
	}
	devices, err := b.devicePlugins(n)
	if err != nil {
		return nil, err
	}
	claims, err := b.resourceClaims()
	if err != nil {
		return nil, err
	}
	resources, err := b.resourcePolicies(n, settings.Spec, devices)
	if err != nil {
		return nil, err
	}
	tracer, err := b.tracer()
	if err != nil {
		return nil, err
	}
	cluster, prober := b.cluster(), b.prober()
	volumes := b.volumes(n, volumeImages{puller, cluster, n}, settings.Spec.Host.SELinux)
	b.registerPlugins(devices, claims, volumes.CSI())
	b.servePodResources(devices, claims, resources)

	// The pods.
	static := b.staticPods(n)
	pods := b.podLoop(n, resources, static, pod.Dependencies{
		Settings: settings, Runtime: b.runtime, Node: n, Cluster: cluster, Objects: b.objects, Manifests: static,
		Volumes: volumes, Images: puller, UserNamespaces: userNamespaces, Probes: prober, Logs: rotator,
		Resources: resources, Claims: podClaims(claims), SocketHook: b.socketHook(),
		Events: b.events, Metrics: pod.NewMetrics(b.metrics), Tracer: tracer,
	})
	b.watchAPIPods(n)

	// What watches the pods and the node.
	usage := b.stats(n, volumes)
	evictor, err := b.evictor(n, puller, usage)
	if err != nil {
		return nil, err
	}
	if err := b.serve(n, pods, usage, prober, b.diagnosis(n, evictor, failures)); err != nil {
		return nil, err
	}
	if err := b.gracefulShutdown(n); err != nil {
		return nil, err
	}
	return &Agent{identity: identity, runtime: b.runtime, node: n, pods: pods, loops: b.loops}, nil
}

func newBuilder(cfg *config.Config, proxy Proxy) (*builder, *credentials.Client, error) {
	metrics, pool := prometheus.NewRegistry(), pod.NewPool()
	identity, client, err := connect(cfg, metrics)
	if err != nil {
		return nil, nil, err
	}
	keepOffline, err := offlineCopy(cfg, client, proxy, pool)
	if err != nil {
		return nil, nil, err
	}
	timeout := cmp.Or(cfg.RuntimeRequestTimeout.Duration, 2*time.Minute)
	runtime, err := cri.Dial(cfg.ContainerRuntimeEndpoint, cfg.ImageServiceEndpoint, timeout)
	if err != nil {
		return nil, nil, err
	}
	events, err := kube.NewEvents(client, "kubelet", cfg.NodeName, float32(*cfg.EventRecordQPS), int(cfg.EventBurst))
	if err != nil {
		return nil, nil, err
	}
	runtime.RegisterMetrics(metrics)
	client.RegisterMetrics(metrics)
	store := objects.New(client)
	loops := []loop{keepOffline, events.Run, store.Run}
	if identity != nil {
		loops = append(loops, identity.Run)
	}
	return &builder{
		cfg: cfg, proxy: proxy, metrics: metrics, client: client, runtime: runtime, callTimeout: timeout,
		events: events, objects: store, pool: pool, cgroups: &pendingCgroups{ready: make(chan struct{})}, loops: loops,
	}, identity, nil
}

// run lists loops for Run to start.
func (b *builder) run(loops ...loop) { b.loops = append(b.loops, loops...) }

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

// closed waits for a channel to close, and reports false if ctx ends first.
func closed(ctx context.Context, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-ctx.Done():
		return false
	}
}
