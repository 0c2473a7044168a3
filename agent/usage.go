package agent

import (
	"context"

	"keelson/agent/server"
	"keelson/agent/stats"
	"keelson/cri/snapshot"
	"keelson/probes"
)

type usageParts struct {
	stats *stats.Stats
	ports *server.Server
}

// wireUsage builds the node's figures, and the ports that serve them and all else.
func (a *Agent) wireUsage() error {
	a.stats = stats.New(stats.Options{
		NodeName: a.cfg.NodeName, RootDir: a.cfg.RootDir, PodLogsDir: a.cfg.PodLogsDir, HostRoot: "/",
		RuntimeCgroup: a.cfg.RuntimeCgroup, SystemCgroup: a.cfg.SystemCgroups, VolumePeriod: a.cfg.VolumeStatsAggPeriod.Duration,
		Pool: a.pods.pool, Runtime: a.runtime, Node: a.node.Current, Volumes: a.volumes.Usage,
		UpperDir: func(ctx context.Context, snapshotter, key string) (string, error) {
			return snapshot.UpperDir(ctx, a.runtime.ImageConnection(), snapshotter, key)
		},
		Tree: func(ctx context.Context) (stats.Tree, error) { return a.cgroups(ctx) },
	})
	a.metrics.MustRegister(a.stats.Collector())
	a.runtime.RegisterMetrics(a.metrics)
	a.client.RegisterMetrics(a.metrics)
	ports, err := server.New(a.cfg, a.client, a.runtime, a.pods.pool, a.pods.healthy, a.metrics)
	if err != nil {
		return err
	}
	ports.Report(a.stats, a.pods.machine.Probes.(*probes.Scheduler).Collector())
	a.ports = ports
	a.parts = append(a.parts, ports.Run, a.stats.Run)
	return nil
}
