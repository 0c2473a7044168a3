package actions

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/cri/spec"
	"keelson/internal/version"
	"keelson/probes"
)

// Start creates an instance of a container, starts it, and runs its postStart hook. If the
// request names an instance, which an earlier Start left, it does only the steps that remain.
type Start struct {
	Runtime     Runtime
	Config      *ContainerConfig
	SocketHook  *ExemptFromSocketHook
	Policy      NetworkPolicy
	BeforeStart func(ctx context.Context, pod *v1.Pod, c *v1.Container, id string)
	Events      Events
	Metrics     *Metrics
	LogLinksDir string
	Release     *version.Current
	// RuntimeChanged asks for a pod to be read from the runtime again.
	RuntimeChanged func(types.UID)
}

func (a *Start) Run(ctx context.Context, r Request) (Update, error) {
	c, existing := r.container(), r.instance()
	if existing.Running() {
		failure := a.postStart(ctx, r, r.ID)
		return r.editLocal(func(l *plan.LocalState) { l.PostStartPending, l.PostStartError = false, failure }), nil
	}

	id, local, ran := r.ID, plan.LocalState{Resources: r.State.Allocated(c)}, false
	if existing != nil {
		// An instance keeps the resources that it was created with.
		local.Resources, local.PostStartPending = r.State.Local[id].Resources, HasPostStart(c)
	}
	update := func(m *plan.Memory) {
		delete(m.Images, c.Name)
		if id != "" {
			m.Local[id] = local
		}
		if ran {
			m.BackOffs[c.Name] = r.State.BackOffAfterStart(c)
		}
	}
	a.Metrics.containers.WithLabelValues(containerType(r)).Inc()
	if r.State.SocketHookOptOut {
		if err := a.SocketHook.exempt(ctx, r.State.Sandbox().ID); err != nil {
			return update, a.fail(r, socketHookFailure, cmp.Or(ctx.Err(), err))
		}
	}
	if sandbox := r.State.Sandbox(); sandbox != nil && !r.State.Used(sandbox) {
		if err := r.policyStep(ctx, a.Policy, func(ctx context.Context) error { return a.Policy.Open(ctx, r.Pod.UID, sandbox.ID) }); err != nil {
			return update, a.fail(r, "FailedNetworkPolicy", err)
		}
	}
	var err error
	if existing == nil {
		if id, err = a.create(ctx, r); err != nil {
			return update, err
		}
	} else if err = a.Config.restoreFiles(ctx, r, existing); err != nil {
		return update, a.fail(r, "CreateContainerConfigError", err)
	}
	if ctx.Err() != nil {
		return update, ctx.Err()
	}
	a.BeforeStart(ctx, r.Pod, c, id)

	if local.PostStartPending = HasPostStart(c); local.PostStartPending {
		if err := r.Dir.MarkPostStart(c.Name, id); err != nil {
			r.Log.Debug("Cannot record that a postStart hook is due", "container", c.Name, "err", err)
		}
	}
	call, cancel := r.uninterruptible(a.Runtime.CallTimeout)
	defer cancel()
	if _, err := a.Runtime.StartContainer(call, &rt.StartContainerRequest{ContainerId: id}); err != nil {
		local.StartRefused, local.Unstartable = classifyStartError(err, existing != nil, r.isRetry())
		ran = local.StartRefused
		return update, a.fail(r, "RunContainerError", err)
	}
	ran = true
	a.Events.Normal(r.Pod, c.Name, "Started", "Container started")
	if err := logs.Link(a.LogLinksDir, r.Pod, c.Name, id, a.Config.logPath(r)); err != nil {
		r.Log.Warn("Cannot link a container's log", "container", c.Name, "err", err)
	} else {
		local.LogLinked = true
	}

	if HasPostStart(c) {
		// The hook may take minutes. Meanwhile the log must be rotated, and OOM kills reported.
		a.RuntimeChanged(r.Pod.UID)
		local.PostStartPending, local.PostStartError = false, a.postStart(ctx, r, id)
	}
	return update, nil
}

func (a *Start) create(ctx context.Context, r Request) (id string, _ error) {
	c := r.container()
	instance := spec.Instance{Container: c, Attempt: r.Attempt, Image: r.State.Images[c.Name].Info}
	request, err := a.Config.createRequest(ctx, r, &instance)
	reason := "CreateContainerConfigError"
	if err == nil {
		call, cancel := r.uninterruptible(a.Runtime.CallTimeout)
		defer cancel()
		var reply *rt.CreateContainerResponse
		reply, err = a.Runtime.CreateContainer(call, request)
		if a.Metrics.imageVolumesTried(request.GetConfig().GetMounts(), err); err == nil {
			a.Events.Normal(r.Pod, c.Name, "Created", "Container created")
			if names := spec.EmptyPodIPVariables(r.Pod, c); len(names) > 0 {
				a.Events.Warning(r.Pod, c.Name, "PodIPUnknown", "The Node has no address yet, so these variables of container %s are empty: %s", c.Name, strings.Join(names, ", "))
			}
			return reply.GetContainerId(), nil
		}
		reason = "CreateContainerError"
	}
	// After an interrupted call the instance may exist, and need its file.
	if instance.TerminationLog != "" && !cri.IsInterrupted(err) {
		_ = os.Remove(instance.TerminationLog) // at worst it goes with the pod's folder
	}
	return "", a.fail(r, reason, err)
}

// classifyStartError derives two fields of plan.LocalState from an error of StartContainer. For an
// existing instance, the error may be due to an earlier call that is still running. So it never counts
// as refused: after a second failure the instance is replaced, and the new one's start decides.
func classifyStartError(err error, existing, retry bool) (refused, unstartable bool) {
	if cri.IsInterrupted(err) || cri.IsAlreadyStarting(err) {
		return false, false
	}
	return !existing, !existing || retry
}

// fail counts and reports a failure, unless it is only a cancellation or a collision with an earlier call.
func (a *Start) fail(r Request, reason string, err error) error {
	if errors.Is(err, context.Canceled) || cri.IsNameReserved(err) || cri.IsAlreadyStarting(err) {
		return err
	}
	a.Metrics.containerFailed(r, reason)
	a.Events.Warning(r.Pod, r.Container, "Failed", "Error: %s", cri.ErrorMessage(err))
	return &WaitingError{Reason: reason, Message: cri.ErrorMessage(err)}
}

// HasPostStart reports whether a container has a postStart hook.
func HasPostStart(c *v1.Container) bool { return c.Lifecycle != nil && c.Lifecycle.PostStart != nil }

// postStart runs an instance's hook, and returns its error message, or "".
func (a *Start) postStart(ctx context.Context, r Request, id string) (failure string) {
	c := r.container()
	err := probes.PostStartHook(ctx, a.Runtime, r.hookTarget(id, a.Release), c.Lifecycle.PostStart)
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
