package pod

import (
	"context"
	"os"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
	"keelson/probes"
)

func hasPostStart(c *v1.Container) bool { return c.Lifecycle != nil && c.Lifecycle.PostStart != nil }

// hookFile names the run whose postStart hook has not ended. Neither the runtime nor the status
// can tell the next agent that, and a hook that is cut short may leave a container unfit for use.
func (w *worker) hookFile(container string) string {
	return w.podPath("keelson_poststart_" + container)
}

func (w *worker) markHookDue(container, id string) {
	if err := os.WriteFile(w.hookFile(container), []byte(id), 0o600); err != nil {
		w.log.Debug("Cannot record that a postStart hook is due", "container", container, "err", err)
	}
}

// postStart runs the hook, and returns why it did not succeed, or "".
func (w *worker) postStart(ctx context.Context, j job, c *v1.Container, id string) (failure string) {
	err := probes.Hook(ctx, w.Runtime, j.pod, c, id, j.pod.Status.PodIP, c.Lifecycle.PostStart)
	if err == nil || j.agent.Err() == nil {
		_ = os.Remove(w.hookFile(c.Name)) // at worst the hook runs twice, which Kubernetes allows
	}
	if err == nil {
		return ""
	}
	if ctx.Err() == nil {
		// The hook's output may hold secrets, and events are widely readable.
		w.warn(j.pod, c.Name, "FailedPostStartHook", "PostStartHook failed")
	}
	return err.Error()
}

// resumePostStart is the start of a container that runs already.
func (w *worker) resumePostStart(j job, c *v1.Container) effect {
	return func(ctx context.Context) (func(), error) {
		failure := w.postStart(ctx, j, c, j.ID)
		return func() {
			w.note(j.ID, func(n *plan.LocalState) { n.PostStartPending, n.PostStartError = false, failure })
		}, nil
	}
}

// recallHooks finds the hooks that the agent before did not see to their end.
func (w *worker) recallHooks() {
	const maxIDLength = 1024
	s := &w.state
	for c := range podspec.Containers(s.Pod) {
		if !hasPostStart(c) {
			continue
		}
		id, _ := readEnd(w.hookFile(c.Name), maxIDLength) // with no file, none is due
		if last := s.LastStatus(c.Name); findRun(s.Runtime, id) != nil && (last == nil || plan.RuntimeID(last.ContainerID) != id) {
			w.note(id, func(n *plan.LocalState) { n.PostStartPending = true })
		}
	}
}

// dropHooks gives up the hooks of the containers that are to be stopped with their pod or sandbox.
func (w *worker) dropHooks() {
	s := &w.state
	for _, run := range s.Runtime.Containers {
		if !s.Local[run.ID].PostStartPending {
			continue
		}
		if sandbox := s.Sandbox(); sandbox == nil || sandbox.ID != run.SandboxID || s.Termination() != nil {
			w.note(run.ID, func(n *plan.LocalState) { n.PostStartPending, n.PostStartError = false, "the hook was cut short" })
		}
	}
}
