package agent

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"keelson/agent/node"
	"keelson/agent/pod"
	"keelson/agent/resources"
	"keelson/cri"
	"keelson/cri/progress"
)

// A podLoop runs the pool and the watch of the runtime, once the runtime has answered.
type podLoop struct {
	pool        *pod.Pool
	callTimeout time.Duration
	// watcher is nil until the runtime has answered.
	watcher atomic.Pointer[cri.Watcher]
}

// podLoop takes the workers' dependencies, less the four that only the runtime's answers can give.
func (b *builder) podLoop(n *node.Node, allocator *resources.Resources, static staticPods, deps pod.Dependencies) *podLoop {
	l := &podLoop{pool: b.pool, callTimeout: b.callTimeout}
	b.run(func(ctx context.Context) error {
		version, err := b.runtime.WaitForRuntime(ctx)
		if err != nil {
			return err
		}
		tree, err := b.setUpCgroups(ctx, n)
		if err != nil {
			return err
		}
		// No pod is worked on before it is known which CPUs and memory are taken.
		if err := allocator.Restore(ctx); err != nil {
			return err
		}
		b.cgroups.set(tree)
		return runAll(ctx, tree.Run, allocator.Run, func(ctx context.Context) error {
			if !closed(ctx, n.RuntimeSeen()) {
				return nil
			}
			deps.RuntimeName, deps.Cgroups = version.GetRuntimeName(), tree
			deps.Admission.SupplementalGroupsPolicy = n.RuntimeFeatures().GetSupplementalGroupsPolicy()
			if deps.RuntimeName == "containerd" {
				deps.PullMeter = progress.New(b.runtime.ImageConnection())
			}
			slog.Info("Using the container runtime", "name", deps.RuntimeName, "version", version.GetRuntimeVersion())
			watcher := cri.NewWatcher(b.runtime, version, b.pool)
			l.watcher.Store(watcher)
			return runAll(ctx, watcher.Run, static.Run, func(ctx context.Context) error { return b.pool.Run(ctx, deps) })
		})
	})
	return l
}

// healthy fails when the runtime has not been listed for longer than two calls that time out would explain.
func (l *podLoop) healthy() error {
	if watcher := l.watcher.Load(); watcher != nil && watcher.SinceLastRelist() > 2*l.callTimeout+time.Minute {
		return fmt.Errorf("pods were last compared with the runtime %s ago", watcher.SinceLastRelist().Round(time.Second))
	}
	return nil
}
