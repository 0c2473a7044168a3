package actions

import (
	"context"

	"keelson/agent/pod/plan"
	"keelson/probes"
)

// PreStop runs a container's preStop hook. The plan cancels it at the end of the grace period.
// A hook that fails is not retried.
type PreStop struct {
	Runtime Runtime
	Events  Events
}

func (a *PreStop) Run(ctx context.Context, r Request) (Update, error) {
	c := r.container()
	if err := probes.PreStopHook(ctx, a.Runtime, r.Pod, c, r.ID, r.Pod.Status.PodIP, c.Lifecycle.PreStop); err != nil && ctx.Err() == nil {
		r.Log.Warn("A preStop hook failed", "container", c.Name, "err", err)
		a.Events.Warning(r.Pod, c.Name, "FailedPreStopHook", "PreStopHook failed")
	}
	return r.editLocal(func(l *plan.LocalState) { l.PreStopDone = true }), nil
}
