package agent

import (
	"context"
	"log/slog"
	"time"

	"keelson/agent/diagnose"
	"keelson/agent/pod"
	"keelson/network/pod/policy"
)

// adoptionTimeout is how long policies wait for a running pod that the runtime cannot describe.
const adoptionTimeout = 30 * time.Second

// An enforcer is the enforcement of network policies, as pods and `keelson why` need it.
type enforcer interface {
	pod.NetworkPolicy
	diagnose.NetworkPolicy
}

// networkPolicy returns nil if enforcement is off, and then removes what an earlier run left.
func (b *builder) networkPolicy() enforcer {
	if !b.cfg.EnforcesNetworkPolicy() {
		b.run(func(ctx context.Context) error {
			if err := policy.Remove(ctx); err != nil && ctx.Err() == nil {
				slog.Warn("Cannot remove the table of network policies, if there is one", "err", err)
			}
			return nil
		})
		return nil
	}
	e := policy.New(b.cfg.NodeName, b.client)
	b.metrics.MustRegister(policy.Drops{})
	b.run(e.Run, func(ctx context.Context) error {
		if b.pool.AwaitAdopted(ctx, adoptionTimeout); ctx.Err() == nil {
			e.PodsKnown()
		}
		return nil
	})
	return e
}
