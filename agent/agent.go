// Package agent is the kubelet half of Keelson. It builds that half's parts, in the order that New
// shows, and holds the adapters between them.
package agent

import (
	"context"
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"keelson/agent/config"
	"keelson/agent/credentials"
	"keelson/agent/node"
	"keelson/agent/objects"
	"keelson/agent/pod"
	"keelson/cri"
	"keelson/internal/follower"
	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

// An Agent registers the node and runs its pods.
type Agent struct {
	// identity and follower are nil without a kubeconfig.
	identity *credentials.Client
	follower *follower.Follower
	runtime  *cri.Client
	node     *node.Node
	pool     *pod.Pool
	pods     *podLoop
	loops    []loop
}

// A loop works until its context ends, or until it fails.
type loop = func(context.Context) error

// New builds every part, and so checks all that can be checked without the runtime and the API server.
// proxy is nil unless the proxy half runs too. failures is the list that the context of Run carries.
func New(cfg *config.Config, proxy Proxy, failures *writes.Failures) (*Agent, error) {
	// The clients and the node.
	b, err := newBuilder(cfg, proxy, failures)
	if err != nil {
		return nil, err
	}

	// What pods are made of.
	settings, err := b.podSettings()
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
	devices, err := b.devicePlugins()
	if err != nil {
		return nil, err
	}
	claims, err := b.resourceClaims()
	if err != nil {
		return nil, err
	}
	resources, err := b.resourcePolicies(settings.Spec, devices)
	if err != nil {
		return nil, err
	}
	tracer, err := b.tracer()
	if err != nil {
		return nil, err
	}
	cluster, prober := b.cluster(), b.prober()
	volumes := b.volumes(puller, cluster, settings.Spec.Host.SELinux)
	b.servePlugins(devices, claims, volumes.CSI(), resources)

	// The pods.
	static, policies := b.staticPods(), b.networkPolicy()
	podMetrics, podsAPI := pod.NewMetrics(b.metrics), b.podsAPI()
	pods := b.podLoop(resources, static, func(r runtimeParts) pod.Dependencies {
		settings.RuntimeName, settings.Admission.SupplementalGroupsPolicy = r.name, r.features.GetSupplementalGroupsPolicy()
		settings.Admission.Gates = b.cfg.Gates
		return pod.Dependencies{
			Settings: settings, Runtime: b.runtime, Node: b.node, Cluster: cluster, Objects: b.objects, Manifests: static,
			Cgroups: r.cgroups, Volumes: volumes, Images: puller, PullMeter: r.pullMeter, UserNamespaces: userNamespaces,
			Resources: resources, Claims: podClaims(claims), DeviceHealth: deviceHealth(devices, claims), SocketHook: b.socketHook(),
			Probes: prober, Logs: rotator, Events: b.events, Metrics: podMetrics, Tracer: tracer, Observer: podsAPI.Update,
			PluginAbsent: devices.PluginAbsent, Endpoints: b.proxy, NetworkPolicy: policies,
		}
	})
	b.watchAPIPods()

	// What watches the pods and the node.
	usage := b.stats(volumes)
	evictor, err := b.evictor(puller, usage)
	if err != nil {
		return nil, err
	}
	if err := b.serve(pods.healthy, usage, prober, b.diagnosis(evictor, policies, failures)); err != nil {
		return nil, err
	}
	if err := b.gracefulShutdown(); err != nil {
		return nil, err
	}
	return &Agent{identity: b.identity, follower: b.follower, runtime: b.runtime, node: b.node, pool: b.pool, pods: pods, loops: b.loops}, nil
}

// newBuilder prepares the clients of the API server and the runtime, and the node. It makes no request.
func newBuilder(cfg *config.Config, proxy Proxy, failures *writes.Failures) (_ *builder, err error) {
	b := &builder{cfg: cfg, proxy: proxy, metrics: prometheus.NewRegistry(), pool: pod.NewPool(), cgroups: &pendingCgroups{ready: wake.NewLatch()}}
	b.metrics.MustRegister(failures)
	if b.identity, b.client, err = b.apiClient(); err != nil {
		return nil, err
	}
	if err := b.offlineCopy(); err != nil {
		return nil, err
	}
	b.followControlPlane()
	if b.runtime, err = cri.Dial(cfg.ContainerRuntimeEndpoint, cfg.ImageServiceEndpoint, cfg.RuntimeRequestTimeout.Duration); err != nil {
		return nil, err
	}
	b.runtime.RegisterMetrics(b.metrics)
	source := v1.EventSource{Component: "kubelet", Host: cfg.NodeName}
	events := kube.NewEvents(b.client, source, float32(*cfg.EventRecordQPS), int(cfg.EventBurst), failures)
	b.events, b.objects = events, objects.New(b.client)
	b.run(events.Run, b.objects.Run)
	b.node, err = b.nodeAndNetwork()
	return b, err
}

// Connection returns the way to the API server as this node, for the proxy half
// to share. It may be called only on a node that has a kubeconfig.
func (a *Agent) Connection() *rest.Config { return a.identity.Connection() }

// Follower returns what keeps the release of both halves in step with the API server.
func (a *Agent) Follower() *follower.Follower { return a.follower }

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

// Healthy fails when the runtime has not been listed for too long.
func (a *Agent) Healthy() error { return a.pods.healthy() }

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
