package actions

import (
	"context"

	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/steps"
)

// PolicyStep is the kind of the steps that wait for a NetworkPolicy.
const PolicyStep = "network policy"

// A NetworkPolicy keeps a pod's address closed, except from just before its first container until its sandbox stops.
type NetworkPolicy interface {
	// AwaitRules precedes a new sandbox, Open its first container, and Close its stop.
	AwaitRules(ctx context.Context, uid types.UID) error
	Open(ctx context.Context, uid types.UID, sandbox string) error
	Close(ctx context.Context, uid types.UID, sandbox string)
}

// policyStep runs a call as a part of the action's step. It does nothing for a pod that policies do not apply to.
func (r Request) policyStep(ctx context.Context, policy NetworkPolicy, call func(context.Context) error) error {
	if policy == nil || r.Pod.Spec.HostNetwork {
		return nil
	}
	ctx, end := steps.Start(ctx, PolicyStep, "")
	err := call(ctx)
	end(err)
	return err
}
