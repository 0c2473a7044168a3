package actions

import (
	"context"
	"fmt"

	"keelson/agent/pod/plan"
	"keelson/cri"
)

const socketHookFailure = "FailedSocketHookOptOut"

// SocketHookAnnotation, set to "false", keeps the socket hook from a pod's connections.
const SocketHookAnnotation = "keelson/socket-hook"

// A SocketHook picks a Service's backend in connect(), before any rule in the pod sees the connection.
type SocketHook interface {
	// Exempt keeps the hook from a network namespace, even if it is installed later.
	Exempt(namespace string) error
}

// ExemptFromSocketHook makes the connections of a sandbox bypass the proxy's socket hook. It is planned for a pod
// whose containers run already. Start does the same before each new container.
type ExemptFromSocketHook struct {
	Runtime Runtime
	Hook    SocketHook
	Events  Events
}

func (a *ExemptFromSocketHook) Run(ctx context.Context, r Request) (Update, error) {
	if err := a.exempt(ctx, r.ID); err != nil {
		if ctx.Err() == nil {
			a.Events.Warning(r.Pod, "", socketHookFailure, "Error: %s", err)
		}
		return nil, err
	}
	return r.editLocal(func(l *plan.LocalState) { l.SocketHookExempt = true }), nil
}

func (a *ExemptFromSocketHook) exempt(ctx context.Context, sandboxID string) error {
	ctx, cancel := context.WithTimeout(ctx, a.Runtime.CallTimeout)
	defer cancel()
	namespace, err := cri.NetworkNamespace(ctx, a.Runtime, sandboxID)
	if err == nil {
		err = a.Hook.Exempt(namespace)
	}
	if err != nil {
		return fmt.Errorf("cannot apply the annotation %s: %s", SocketHookAnnotation, cri.ErrorMessage(err))
	}
	return nil
}
