package actions

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/internal/steps"
	"keelson/internal/wake"
)

// Endpoints is the proxy half's view of the node's pods as backends of Services.
type Endpoints interface {
	// IsEndpoint does no I/O.
	IsEndpoint(pod types.UID) bool
	// AwaitRemoval returns false if ctx ends before the pod has left the ready endpoints and this node's rules.
	AwaitRemoval(ctx context.Context, pod types.UID) bool
}

// LeaveEndpoints waits, until the action's deadline at the latest, for Services to stop sending the pod new connections.
type LeaveEndpoints struct {
	Endpoints Endpoints
	// Settle is the time that other nodes get, once this one has removed the pod.
	Settle time.Duration
}

func (a *LeaveEndpoints) Run(ctx context.Context, r Request) (Update, error) {
	bounded, cancel := context.WithDeadline(ctx, r.Deadline)
	defer cancel()
	if a.Endpoints.AwaitRemoval(bounded, r.Pod.UID) {
		steps.Report(ctx, "other nodes get %s to remove it too", a.Settle)
		wake.Sleep(bounded, a.Settle, nil)
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return func(m *plan.Memory) { m.LeftEndpoints = true }, nil
}
