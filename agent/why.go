package agent

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/diagnose"
	"keelson/agent/tracing"
	"keelson/internal/diagnosis"
	"keelson/network/pod/cni"
)

// wireWhy builds what explains the node: the answers to `keelson why`, and traces.
func (a *Agent) wireWhy() error {
	handler := diagnose.Sources{
		Diagnostics: a.pods.pool.Diagnostics, Node: a.node.Current, Standings: a.evictor.Explain, Failures: a.failures,
		Reach: a.reachAPI, Secrets: a.objects.SecretValues, Proxy: a.proxy, PodNetwork: a.podNetwork(),
		CheckNetwork: func(ctx context.Context, sandbox string) error { return cni.Check(ctx, a.runtime, sandbox) },
	}.Handler()
	a.ports.Explain(handler)
	a.parts = append(a.parts, func(ctx context.Context) error {
		if err := diagnose.Serve(ctx, diagnosis.Socket, handler); err != nil {
			slog.Warn("`keelson why` will not work on the node itself", "err", err)
		}
		return nil
	})

	if settings := a.cfg.Tracing; settings != nil {
		exporter, err := tracing.New(*cmp.Or(settings.Endpoint, new("")), *cmp.Or(settings.SamplingRatePerMillion, new(int32)), a.cfg.NodeName)
		if err != nil {
			return err
		}
		a.pods.machine.Tracer, a.parts = exporter, append(a.parts, exporter.Run)
	}
	return nil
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
