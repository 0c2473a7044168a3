package pod

import (
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
)

const (
	// socketHookAnnotation, set to "false", keeps the socket hook from a pod's connections.
	socketHookAnnotation = "keelson/socket-hook"
	socketHookFailure    = "FailedSocketHookOptOut"
)

// A SocketHook picks a Service's backend in connect(), before any rule in the pod sees the connection.
type SocketHook interface {
	// Exempt keeps the hook from a network namespace, even if it is installed later.
	Exempt(namespace string) error
}

// optsOut is false of a pod on the host's network, whose exemption would be the whole node's.
func (m *Dependencies) optsOut(pod *v1.Pod) bool {
	return m.SocketHook != nil && !pod.Spec.HostNetwork && pod.Annotations[socketHookAnnotation] == "false"
}

func (m *Dependencies) exempt(ctx context.Context, sandbox *cri.Sandbox) error {
	ctx, cancel := context.WithTimeout(ctx, m.CallTimeout)
	defer cancel()
	namespace, err := cri.NetworkNamespace(ctx, m.Runtime, sandbox.ID)
	if err == nil {
		err = m.SocketHook.Exempt(namespace)
	}
	if err != nil {
		return fmt.Errorf("cannot apply the annotation %s: %s", socketHookAnnotation, cri.Message(err))
	}
	return nil
}

// An exemption is the one that a worker has made, or is making, for running containers.
type exemption struct {
	sandboxID string
	stop      context.CancelFunc
}

// keepExempt exempts a pod whose containers run already: the hook may be newer
// than they are, and so may the annotation.
func (w *worker) keepExempt(ctx context.Context, running bool) {
	pod := w.state.Pod
	var sandbox *cri.Sandbox
	if running && w.optsOut(pod) {
		sandbox = w.state.Sandbox()
	}
	if w.exemption != nil && (sandbox == nil || sandbox.ID != w.exemption.sandboxID) {
		w.exemption.stop()
		w.exemption = nil
	}
	if sandbox == nil || w.exemption != nil {
		return
	}
	ctx, stop := context.WithCancel(ctx)
	w.exemption = &exemption{sandbox.ID, stop}
	w.working.Go(func() {
		for failures := 1; ; failures++ {
			err := w.exempt(ctx, sandbox)
			if err == nil || ctx.Err() != nil {
				return
			}
			w.warn(pod, "", socketHookFailure, "Error: %s", err)
			select {
			case <-ctx.Done():
				return
			case <-time.After(plan.RetryDelay(failures)):
			}
		}
	})
}
