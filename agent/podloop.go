package agent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/cgroup"
	"keelson/agent/pod"
	"keelson/agent/pod/actions"
	"keelson/agent/resources"
	"keelson/cri"
	"keelson/cri/progress"
	"keelson/cri/spec"
	"keelson/internal/wake"
)

// A podLoop runs the pool and the watch of the runtime, once the runtime has answered.
type podLoop struct {
	callTimeout time.Duration
	// watcher is nil until the runtime has answered.
	watcher atomic.Pointer[cri.Watcher]
}

// runtimeParts are what the workers need, and only the runtime's answers can give.
type runtimeParts struct {
	name     string
	features *rt.RuntimeFeatures
	cgroups  *cgroup.Tree
	// pullMeter is nil unless the runtime is containerd.
	pullMeter actions.PullMeter
}

// podLoop calls dependencies once, when the runtime has answered.
func (b *builder) podLoop(allocator *resources.Resources, static staticPods, dependencies func(runtimeParts) pod.Dependencies) *podLoop {
	l := &podLoop{callTimeout: b.cfg.RuntimeRequestTimeout.Duration}
	b.run(func(ctx context.Context) error {
		version, err := b.runtime.WaitForRuntime(ctx)
		if err != nil {
			return err
		}
		tree, err := b.setUpCgroups(ctx)
		if err != nil {
			return err
		}
		// No pod is worked on before it is known which CPUs and memory are taken.
		if err := allocator.Restore(ctx); err != nil {
			return err
		}
		b.cgroups.set(tree)
		return runAll(ctx, tree.Run, allocator.Run, func(ctx context.Context) error {
			if !wake.Await(ctx, b.node.RuntimeSeen()) {
				return nil
			}
			r := runtimeParts{name: version.GetRuntimeName(), features: b.node.RuntimeFeatures(), cgroups: tree}
			if r.name == "containerd" {
				r.pullMeter = progress.New(b.runtime.ImageConnection())
			}
			slog.Info("Using the container runtime", "name", r.name, "version", version.GetRuntimeVersion())
			watcher := cri.NewWatcher(b.runtime, version, b.pool)
			l.watcher.Store(watcher)
			return runAll(ctx, watcher.Run, static.Run, func(ctx context.Context) error { return b.pool.Run(ctx, dependencies(r)) })
		})
	})
	return l
}

// healthy fails when the runtime has not been listed for longer than two calls that time out would explain.
func (l *podLoop) healthy() error {
	watcher := l.watcher.Load()
	if watcher == nil {
		return nil
	}
	if since := watcher.SinceLastRelist(); since > 2*l.callTimeout+time.Minute {
		return fmt.Errorf("pods were last compared with the runtime %s ago", since.Round(time.Second))
	}
	return nil
}

// pendingCgroups is the cgroup tree, which cannot be made until the runtime has named its cgroup driver.
type pendingCgroups struct {
	tree  *cgroup.Tree
	ready *wake.Latch
}

func (p *pendingCgroups) set(tree *cgroup.Tree) {
	p.tree = tree
	p.ready.Open()
}

func (p *pendingCgroups) await(ctx context.Context) (*cgroup.Tree, error) {
	if !p.ready.Wait(ctx) {
		return nil, ctx.Err()
	}
	return p.tree, nil
}

func (b *builder) setUpCgroups(ctx context.Context) (*cgroup.Tree, error) {
	cfg := b.cfg
	driver, err := b.runtime.CgroupDriver(ctx)
	if err != nil {
		return nil, err
	}
	if driver != "" && driver != cfg.CgroupDriver {
		slog.Info("The runtime's cgroup driver overrides the configured one", "driver", driver)
	}
	o := cgroup.Options{
		Driver: cmp.Or(driver, cfg.CgroupDriver), Root: cfg.CgroupRoot, PerQOS: *cfg.CgroupsPerQOS,
		CPUCFSQuota: *cfg.CPUCFSQuota, CPUCFSQuotaPeriod: cfg.CPUCFSQuotaPeriod.Duration, PodPIDsLimit: *cfg.PodPidsLimit,
		Enforce: slices.Contains(cfg.EnforceNodeAllocatable, "pods"), Limit: b.node.CgroupLimit(), MemoryQoS: b.memoryQoS(),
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
	b.exportProtectedMemory(tree)
	if cfg.KubeletCgroups != "" {
		if err := tree.Join(cfg.KubeletCgroups); err != nil {
			slog.Warn("Keelson stays in the cgroup that it was started in", "err", err)
		}
	}
	return tree, tree.Setup()
}
