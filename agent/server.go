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

func (a *Agent) stats(v *volumes.Volumes) *stats.Stats {
	cfg := a.cfg
	usage := stats.New(stats.Options{
		NodeName: cfg.NodeName, RootDir: cfg.RootDir, PodLogsDir: cfg.PodLogsDir, HostRoot: "/",
		RuntimeCgroup: cfg.RuntimeCgroup, SystemCgroup: cfg.SystemCgroups, VolumePeriod: cfg.VolumeStatsAggPeriod.Duration,
		Pool: a.pool, Runtime: a.runtime, Node: a.node.Current, Volumes: v.Usage,
		UpperDir: func(ctx context.Context, snapshotter, key string) (string, error) {
			return snapshot.UpperDir(ctx, a.runtime.ImageConnection(), snapshotter, key)
		},
		Tree: func(ctx context.Context) (stats.Tree, error) { return a.awaitCgroups(ctx) },
	})
	a.metrics.MustRegister(usage.Collector())
	a.run(usage.Run)
	return usage
}

// diagnosis returns the handler of `keelson why`, which it also serves on the node's own socket.
func (a *Agent) diagnosis(evictor *eviction.Evictor, failures *writes.Failures) http.Handler {
	handler := diagnose.Sources{
		Diagnostics: a.pool.Diagnostics, Node: a.node.Current, Signals: evictor.Explain, Failures: failures,
		Reach: a.reachAPI, Secrets: a.objects.SecretValues, Proxy: a.proxy,
		CheckNetwork: func(ctx context.Context, sandbox string) error { return cni.Check(ctx, a.runtime, sandbox) },
		PodNetwork: diagnose.PodNetwork{Namespace: func(ctx context.Context, sandbox string) (string, error) {
			return cri.NetworkNamespace(ctx, a.runtime, sandbox)
		}},
	}.Handler()
	a.run(func(ctx context.Context) error {
		if err := diagnose.Serve(ctx, diagnosis.Socket, handler); err != nil {
			slog.Warn("`keelson why` will not work on the node itself", "err", err)
		}
		return nil
	})
	return handler
}

func (a *Agent) reachAPI(ctx context.Context) error {
	if a.client == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_, err := a.client.Nodes().Get(ctx, a.cfg.NodeName, metav1.GetOptions{ResourceVersion: "0"})
	return err
}

// serve builds the kubelet API, and the rotation of its certificate.
func (a *Agent) serve(usage *stats.Stats, prober *probes.Scheduler, why http.Handler) {
	api, err := server.New(server.Options{
		Config: a.cfg, Client: a.client, Runtime: a.runtime, Pods: a.pool, Healthy: a.Healthy,
		Metrics: a.metrics, Usage: usage, ProbeMetrics: prober.Collector(), Why: why,
	})
	a.check(err)
	a.run(api.Run)
	if a.cfg.ServerTLSBootstrap {
		a.run(credentials.NewServing(a.cfg, a.client.CertificateSigningRequests(), a.node, a.metrics).Run)
	}
}
