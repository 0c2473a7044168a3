// Package agent is the kubelet half of Keelson. It only wires its parts together.
package agent

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"keelson/agent/cgroup"
	"keelson/agent/config"
	"keelson/agent/diagnose"
	"keelson/agent/node"
	"keelson/agent/objects"
	"keelson/agent/pod"
	"keelson/cri"
	"keelson/cri/images"
	"keelson/internal/kube"
	"keelson/internal/writes"
	"keelson/network/pod/hostrules"
	"keelson/volumes"
)

// A Proxy is the other half, as far as this one knows it.
type Proxy interface {
	Synced() <-chan struct{}
	MayHookSockets() bool
	// Yield leaves Services to kube-proxy while that runs on the node.
	Yield(kubeProxyRuns bool)
	SetPodsInNodeCIDRs(bool)
	pod.SocketHook
	diagnose.Proxy
	UseOfflineStores(shelves func(name string) kube.OfflineStore, pods func() []*v1.Pod)
}

// An Agent registers the node and runs its pods.
type Agent struct {
	cfg *config.Config
	// client is nil on a node that runs static pods alone.
	client  *kube.Client
	proxy   Proxy
	runtime *cri.Client
	events  record.EventRecorder
	metrics *prometheus.Registry
	node    *node.Node
	objects *objects.Store
	images  *images.Puller
	volumes *volumes.Volumes
	pods    *pods
	// failures is the list that the context of Run carries.
	failures *writes.Failures
	// tree is set when treeReady is closed.
	tree      *cgroup.Tree
	treeReady chan struct{}
	storageParts
	usageParts
	pressureParts
	deviceParts
	policyParts
	credentialParts
	// parts run for as long as the agent does.
	parts []func(context.Context) error
}

// New checks all that can be checked without the runtime and the API server.
// proxy is nil unless the proxy half runs too.
func New(cfg *config.Config, proxy Proxy, failures *writes.Failures) (*Agent, error) {
	a := &Agent{cfg: cfg, proxy: proxy, failures: failures, metrics: prometheus.NewRegistry(), treeReady: make(chan struct{})}
	a.metrics.MustRegister(failures)
	var proxySynced <-chan struct{}
	if proxy != nil {
		proxySynced = proxy.Synced()
	}
	var err error
	if a.client, err = a.connect(); err != nil {
		return nil, err
	}
	if err := a.wireOffline(); err != nil {
		return nil, err
	}
	timeout := cmp.Or(cfg.RuntimeRequestTimeout.Duration, 2*time.Minute)
	if a.runtime, err = cri.Dial(cfg.ContainerRuntimeEndpoint, cfg.ImageServiceEndpoint, timeout); err != nil {
		return nil, err
	}
	events, err := kube.NewEvents(a.client, "kubelet", cfg.NodeName, float32(*cfg.EventRecordQPS), int(cfg.EventBurst))
	if err != nil {
		return nil, err
	}
	a.events, a.objects = events, objects.New(a.client)
	if a.node, err = node.New(cfg, a.client, a.runtime, a.events, proxySynced); err != nil {
		return nil, err
	}
	if a.pods, err = a.newPods(timeout); err != nil {
		return nil, err
	}
	if proxy != nil && proxy.MayHookSockets() {
		a.pods.machine.SocketHook = proxy
	}
	a.node.OnChange(a.pods.pool.NodeChanged)
	for _, wire := range []func() error{a.wireDevices, a.wirePolicies, a.wireSizes, a.wireStorage, a.wireNetwork, a.wireUsage, a.wirePressure, a.wireServingCertificate, a.wireShutdown, a.wireWhy} {
		if err := wire(); err != nil {
			return nil, err
		}
	}
	a.parts = append(a.parts, events.Run, a.objects.Run, a.node.Run, a.runPods, a.runCgroups)
	if *cfg.MakeIPTablesUtilChains {
		a.parts = append(a.parts, hostrules.Run)
	}
	return a, nil
}

// Run works until ctx ends or a part fails. Pods keep running afterwards.
func (a *Agent) Run(ctx context.Context) error {
	return errors.Join(runAll(ctx, a.parts...), a.runtime.Close())
}

func (a *Agent) runCgroups(ctx context.Context) error {
	tree, err := a.cgroups(ctx)
	if err != nil {
		return err
	}
	return tree.Run(ctx)
}

// runAll runs parts side by side, and stops them all when one fails.
func runAll(ctx context.Context, parts ...func(context.Context) error) error {
	group, running := errgroup.WithContext(ctx)
	for _, part := range parts {
		group.Go(func() error { return part(running) })
	}
	if err := group.Wait(); ctx.Err() == nil || !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}
