package cri

import (
	"context"
	"encoding/json"
	"fmt"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// NetworkNamespace returns the path of a sandbox's network namespace. CRI has no
// field for it, but containerd and CRI-O both put the OCI spec in the verbose status.
func NetworkNamespace(ctx context.Context, runtime Reader, sandboxID string) (string, error) {
	reply, err := runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: sandboxID, Verbose: true})
	if err != nil {
		return "", err
	}
	var info struct {
		RuntimeSpec struct {
			Linux struct {
				Namespaces []struct{ Type, Path string }
			}
		}
	}
	if err := json.Unmarshal([]byte(reply.GetInfo()["info"]), &info); err != nil {
		return "", fmt.Errorf("read the runtime's details of sandbox %s: %w", sandboxID, err)
	}
	for _, namespace := range info.RuntimeSpec.Linux.Namespaces {
		if namespace.Type == "network" && namespace.Path != "" {
			return namespace.Path, nil
		}
	}
	return "", fmt.Errorf("the runtime names no network namespace for sandbox %s", sandboxID)
}
