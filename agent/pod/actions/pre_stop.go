package actions

import (
	"context"

	"keelson/agent/pod/plan"
	"keelson/internal/version"
	"keelson/probes"
)

// PreStop runs a container's preStop hook. The plan cancels it once the container has gone, or is killed outright.
// A hook that fails is not retried.
type PreStop struct {
	Runtime Runtime
	Events  Events
	Release *version.Current
}

func (a *PreStop) Run(ctx context.Context, r Request) (Update, error) {
	c := r.container()
	if err := probes.PreStopHook(ctx, a.Runtime, r.hookTarget(r.ID, a.Release), c.Lifecycle.PreStop); err != nil && ctx.Err() == nil {
		r.Log.Warn("A preStop hook failed", "container", c.Name, "err", err)
		a.Events.Warning(r.Pod, c.Name, "FailedPreStopHook", "PreStopHook failed")
	}
	return r.editLocal(func(l *plan.LocalState) { l.PreStopDone = true }), nil
}

func (r Request) hookTarget(id string, release *version.Current) probes.Target {
	return probes.Target{Pod: r.Pod, Container: r.container(), ContainerID: id, PodIP: r.Pod.Status.PodIP, Release: release}
}
