package actions

import (
	"context"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

// RemoveSandbox deletes a stopped sandbox from the runtime.
type RemoveSandbox struct{ Runtime Runtime }

func (a *RemoveSandbox) Run(ctx context.Context, r Request) (Update, error) {
	_, err := a.Runtime.RemovePodSandbox(ctx, &rt.RemovePodSandboxRequest{PodSandboxId: r.ID})
	return nil, cri.IgnoreNotFound(err)
}
