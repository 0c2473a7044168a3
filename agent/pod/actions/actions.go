// Package actions carries out the actions that package plan asks for. Each plan.Kind has one type, in one
// file, whose fields are the dependencies that it uses; pod.Dependencies documents them, and which may be nil.
// Stock does this work in SyncPod and killPod.
//
// An action keeps no state. It reads a copy of the pod's state, and returns an Update to the pod's
// memory. Each is safe to repeat, because the agent may die at any point in it.
package actions

import (
	"context"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/poddir"
	"keelson/cri"
	"keelson/internal/podspec"
)

// shutdownTimeout is how long a stopping agent waits for the CRI calls that must not be cancelled.
const shutdownTimeout = 10 * time.Second

// An Action does the work of one plan.Kind, for any pod.
type Action interface {
	// Run's context ends when the plan no longer lists the action. The Update may
	// be nil, and applies even if there is an error.
	Run(ctx context.Context, r Request) (Update, error)
}

// An Update records the outcome of an action in the pod's memory.
type Update func(*plan.Memory)

// A Request holds the arguments of one run of an action. Nothing in it changes meanwhile.
type Request struct {
	plan.Action
	// Pod has its current status.
	Pod *v1.Pod
	// State is a copy of the pod's state from just before the action began.
	State  *plan.State
	Static bool
	Dir    poddir.Dir
	Log    *slog.Logger
	// AgentCtx ends when the agent stops, and not when the plan changes.
	AgentCtx context.Context
}

// A WaitingError is a failure that the container's status shows with a reason of its own, such as ErrImagePull.
type WaitingError struct {
	Reason, Message string
	// RetryAt overrides the usual back-off, unless it is zero.
	RetryAt time.Time
}

func (e *WaitingError) Error() string { return e.Message }

func (r Request) container() *v1.Container {
	c, _ := podspec.Container(r.Pod, r.Container)
	return c
}

// instance returns the instance that the action names, or nil.
func (r Request) instance() *cri.Container { return plan.Instance(r.State.Runtime, r.ID) }

// isRetry reports whether the same action has just failed.
func (r Request) isRetry() bool {
	_, failed := r.State.FailureOf(r.Action)
	return failed
}

// editLocal returns an Update to the LocalState of the instance or sandbox that the action names.
func (r Request) editLocal(edit func(*plan.LocalState)) Update {
	return func(m *plan.Memory) { m.EditLocal(r.ID, edit) }
}

// uninterruptible returns the context for a CRI call whose outcome would be unknown if it were
// cancelled. A change of plan does not cancel it, and a stopping agent does after shutdownTimeout.
func (r Request) uninterruptible(timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.AgentCtx), timeout)
	stop := context.AfterFunc(r.AgentCtx, func() { time.AfterFunc(shutdownTimeout, cancel) })
	return ctx, func() {
		stop()
		cancel()
	}
}

// Runtime is the CRI runtime service.
type Runtime struct {
	rt.RuntimeServiceClient
	// CallTimeout bounds one call.
	CallTimeout time.Duration
}

// Events records events about a pod, or about one of its containers if container is not empty.
type Events struct{ record.EventRecorder }

// Normal records an event of the type Normal.
func (e Events) Normal(pod *v1.Pod, container, reason, format string, args ...any) {
	e.Eventf(podspec.Reference(pod, container), v1.EventTypeNormal, reason, format, args...)
}

// Warning records an event of the type Warning.
func (e Events) Warning(pod *v1.Pod, container, reason, format string, args ...any) {
	e.Eventf(podspec.Reference(pod, container), v1.EventTypeWarning, reason, format, args...)
}
