package agent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"keelson/agent/cgroup"
	"keelson/agent/pod"
	"keelson/agent/resources"
	"keelson/cri"
	"keelson/cri/progress"
	"keelson/cri/spec"
	"keelson/internal/wake"
)

// runPods waits for the runtime, completes the workers' dependencies from its answers, and runs the pool.
func (a *Agent) runPods(ctx context.Context, allocator *resources.Resources, static staticPods, deps pod.Dependencies) error {
	version, err := a.runtime.WaitForRuntime(ctx)
	if err != nil {
		return err
	}
	if a.cgroups, err = a.setUpCgroups(ctx); err != nil {
		return err
	}
	// No pod is worked on before it is known which CPUs and memory are taken.
	if err := allocator.Restore(ctx); err != nil {
		return err
	}
	close(a.cgroupsReady)
	return runAll(ctx, a.cgroups.Run, allocator.Run, func(ctx context.Context) error {
		if !wake.Await(ctx, a.node.RuntimeSeen()) {
			return nil
		}
		deps.RuntimeName, deps.Cgroups = version.GetRuntimeName(), a.cgroups
		deps.Admission.SupplementalGroupsPolicy = a.node.RuntimeFeatures().GetSupplementalGroupsPolicy()
		if deps.RuntimeName == "containerd" {
			deps.PullMeter = progress.New(a.runtime.ImageConnection())
		}
		slog.Info("Using the container runtime", "name", deps.RuntimeName, "version", version.GetRuntimeVersion())
		watcher := cri.NewWatcher(a.runtime, version, a.pool)
		a.watcher.Store(watcher)
		return runAll(ctx, watcher.Run, static.Run, func(ctx context.Context) error { return a.pool.Run(ctx, deps) })
	})
}

// Healthy fails when the runtime has not been listed for longer than two calls that time out would explain.
func (a *Agent) Healthy() error {
	if watcher := a.watcher.Load(); watcher != nil && watcher.SinceLastRelist() > 2*a.cfg.RuntimeRequestTimeout.Duration+time.Minute {
		return fmt.Errorf("pods were last compared with the runtime %s ago", watcher.SinceLastRelist().Round(time.Second))
	}
	return nil
}

// awaitCgroups waits for the cgroup tree, which cannot be made until the runtime has named its cgroup driver.
func (a *Agent) awaitCgroups(ctx context.Context) (*cgroup.Tree, error) {
	if !wake.Await(ctx, a.cgroupsReady) {
		return nil, ctx.Err()
	}
	return a.cgroups, nil
}

func (a *Agent) setUpCgroups(ctx context.Context) (*cgroup.Tree, error) {
	cfg := a.cfg
	driver, err := a.runtime.CgroupDriver(ctx)
	if err != nil {
		return nil, err
	}
	if driver != "" && driver != cfg.CgroupDriver {
		slog.Info("The runtime's cgroup driver overrides the configured one", "driver", driver)
	}
	o := cgroup.Options{
		Driver: cmp.Or(driver, cfg.CgroupDriver), Root: cfg.CgroupRoot, PerQOS: *cfg.CgroupsPerQOS,
		CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration, PodPIDsLimit: *cfg.PodPidsLimit,
		Enforce: slices.Contains(cfg.EnforceNodeAllocatable, "pods"), Limit: a.node.CgroupLimit(),
	}
	if o.QOSReservedPercent, err = cfg.QOSReservedPercent(); err != nil {
		return nil, err
	}
	for _, r := range cfg.ReservedCgroups() {
		o.Reservations = append(o.Reservations, cgroup.Reservation(r))
	}
	if cfg.CPUManagerPolicy == "static" {
		o.SkipCPUQuota = spec.HasExclusiveCPUs
	}
	tree, err := cgroup.New(o)
	if err != nil {
		return nil, err
	}
	if cfg.KubeletCgroups != "" {
		if err := tree.Join(cfg.KubeletCgroups); err != nil {
			slog.Warn("Keelson stays in the cgroup that it was started in", "err", err)
		}
	}
	return tree, tree.Setup()
}
