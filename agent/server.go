package agent

import (
	"context"
	"log/slog"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/credentials"
	"keelson/agent/diagnose"
	"keelson/agent/server"
	"keelson/agent/server/podsapi"
	"keelson/agent/stats"
	"keelson/cri"
	"keelson/cri/snapshot"
	"keelson/eviction"
	"keelson/internal/diagnosis"
	"keelson/internal/writes"
	"keelson/network/pod/cni"
	"keelson/probes"
	"keelson/volumes"
)

func (b *builder) stats(v *volumes.Volumes) *stats.Stats {
	cfg := b.cfg
	usage := stats.New(stats.Options{
		NodeName: cfg.NodeName, RootDir: cfg.RootDir, PodLogsDir: cfg.PodLogsDir, HostRoot: "/",
		RuntimeCgroup: cfg.RuntimeCgroup, SystemCgroup: cfg.SystemCgroups, VolumePeriod: cfg.VolumeStatsAggPeriod.Duration,
		Gates: cfg.Gates, Pool: b.pool, Runtime: b.runtime, Node: b.node.Current, Volumes: v.Usage,
		UpperDir: func(ctx context.Context, snapshotter, key string) (string, error) {
			return snapshot.UpperDir(ctx, b.runtime.ImageConnection(), snapshotter, key)
		},
		Tree: func(ctx context.Context) (stats.Tree, error) { return b.cgroups.await(ctx) },
	})
	b.metrics.MustRegister(usage.Collector(), b.pool.Collector(), cfg.Gates.Collector())
	b.run(usage.Run)
	return usage
}

// diagnosis returns the handler of `keelson why`, which it also serves on the node's own socket.
func (b *builder) diagnosis(evictor *eviction.Evictor, policies diagnose.NetworkPolicy, failures *writes.Failures) http.Handler {
	handler := diagnose.Sources{
		Diagnostics: b.pool.Diagnostics, Node: b.node.Current, Signals: evictor.Explain, Failures: failures,
		Reach: b.reachAPI, Secrets: b.objects.SecretValues, Proxy: b.proxy, NetworkPolicy: policies,
		CheckNetwork: func(ctx context.Context, sandbox string) error { return cni.Check(ctx, b.runtime, sandbox) },
		PodNetwork: diagnose.PodNetwork{Namespace: func(ctx context.Context, sandbox string) (string, error) {
			return cri.NetworkNamespace(ctx, b.runtime, sandbox)
		}},
	}.Handler()
	b.run(func(ctx context.Context) error {
		if err := diagnose.Serve(ctx, diagnosis.Socket, handler); err != nil {
			slog.Warn("`keelson why` will not work on the node itself", "err", err)
		}
		return nil
	})
	return handler
}

func (b *builder) reachAPI(ctx context.Context) error {
	if b.client == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_, err := b.client.Nodes().Get(ctx, b.cfg.NodeName, metav1.GetOptions{ResourceVersion: "0"})
	return err
}

func (b *builder) podsAPI() *podsapi.Server {
	api := podsapi.New(b.cfg.RootDir, b.cfg.Gates, b.pool.Synced(), b.metrics)
	b.run(api.Run)
	return api
}

// serve builds the kubelet API, and the rotation of its certificate.
func (b *builder) serve(healthy func() error, usage *stats.Stats, prober *probes.Scheduler, why http.Handler) error {
	api, err := server.New(server.Options{
		Config: b.cfg, Client: b.client, Runtime: b.runtime, Pods: b.pool, Healthy: healthy,
		Metrics: b.metrics, Usage: usage, ProbeMetrics: prober.Collector(), Why: why,
	})
	if err != nil {
		return err
	}
	b.run(api.Run)
	if b.cfg.ServerTLSBootstrap {
		b.run(credentials.NewServing(b.cfg, b.client.CertificateSigningRequests(), b.node, b.metrics).Run)
	}
	return nil
}
