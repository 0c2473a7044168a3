package actions

import (
	"context"

	v1 "k8s.io/api/core/v1"

	"keelson/probes"
)

// HasPostStart reports whether a container has a postStart hook.
func HasPostStart(c *v1.Container) bool { return c.Lifecycle != nil && c.Lifecycle.PostStart != nil }

// postStart runs an instance's hook, and returns its error message, or "".
func (a *Start) postStart(ctx context.Context, r Request, id string) (failure string) {
	c := r.container()
	err := probes.PostStartHook(ctx, a.Runtime, r.Pod, c, id, r.Pod.Status.PodIP, c.Lifecycle.PostStart)
	// A hook that the agent's shutdown interrupted stays marked, so that the next agent runs it again.
	if err == nil || r.AgentCtx.Err() == nil {
		r.Dir.UnmarkPostStart(c.Name)
	}
	if err == nil {
		return ""
	}
	if ctx.Err() == nil {
		// The hook's output may hold secrets, and events are widely readable.
		a.Events.Warning(r.Pod, c.Name, "FailedPostStartHook", "PostStartHook failed")
	}
	return err.Error()
}
