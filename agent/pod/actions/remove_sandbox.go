package actions

import (
	"context"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

// RemoveSandbox deletes a stopped sandbox from the runtime.
type RemoveSandbox struct{ Runtime Runtime }

// Run implements Action.
func (a *RemoveSandbox) Run(ctx context.Context, r Request) (Update, error) {
	return nil, a.remove(ctx, r.ID)
}

func (a *RemoveSandbox) remove(ctx context.Context, id string) error {
	_, err := a.Runtime.RemovePodSandbox(ctx, &rt.RemovePodSandboxRequest{PodSandboxId: id})
	return cri.IgnoreNotFound(err)
}
