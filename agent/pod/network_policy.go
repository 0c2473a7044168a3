package pod

import (
	"context"
	"slices"
	"time"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/internal/wake"
	"keelson/network/pod/policy"
)

// reportNetwork tells NetworkPolicy of the pod's labels and addresses. It must precede the actions that ask about them.
func (w *worker) reportNetwork() {
	s := &w.state
	if w.deps.NetworkPolicy == nil || s.Pod.Spec.HostNetwork {
		return
	}
	if sandbox := addressHolder(s); s.Purged || sandbox.ID == "" && (w.orphan || podspec.IsTerminal(s.Last.Phase)) {
		w.deps.NetworkPolicy.SetPod(w.uid, nil, policy.Sandbox{})
	} else {
		sandbox.Orphan = w.orphan
		w.deps.NetworkPolicy.SetPod(w.uid, s.Pod, sandbox)
	}
}

// addressHolder returns the newest sandbox if it is ready, or has died and left containers running on its network.
func addressHolder(s *plan.State) policy.Sandbox {
	if len(s.Runtime.Sandboxes) == 0 {
		return policy.Sandbox{}
	}
	newest := s.Runtime.Sandboxes[0]
	if newest.HostNetwork || !newest.Ready && !slices.ContainsFunc(s.Runtime.Containers, func(c *cri.Container) bool { return c.SandboxID == newest.ID && c.Alive() }) {
		return policy.Sandbox{}
	}
	return policy.Sandbox{ID: newest.ID, Addresses: newest.IPs, Used: s.Used(newest)}
}

// AwaitAdopted waits until the pods have been listed, if only from the offline store, and each has then had a
// sync. patience limits the wait for those syncs.
func (p *Pool) AwaitAdopted(ctx context.Context, patience time.Duration) {
	if !wake.Await(ctx, p.sourcesRead.Done()) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, w := range p.allWorkers() {
		_ = w.await(ctx, func(v *snapshot) bool { return v.synced }) // a pod that cannot be read must not hold up the others
	}
}
