package cni

import (
	"context"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/libcni"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// HasPods reports whether a sandbox that is ready holds an address from host-local in the named network.
func HasPods(ctx context.Context, runtime Runtime, network string) (bool, error) {
	held, err := holdings(stateDir, &libcni.NetworkConfigList{Name: network}, nil)
	if err != nil || len(held) == 0 {
		return false, err
	}
	ids := map[string]bool{}
	for who := range held {
		ids[who.id] = true
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	reply, err := runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
	if err != nil {
		return false, fmt.Errorf("ask the runtime which pods are on network %q: %w", network, err)
	}
	return slices.ContainsFunc(reply.GetItems(), func(s *rt.PodSandbox) bool {
		return ids[s.GetId()] && s.GetState() == rt.PodSandboxState_SANDBOX_READY
	}), nil
}
