// Package snapshot finds a container's writable layer. CRI has no call for that, so it uses containerd's snapshot API.
package snapshot

import (
	"context"
	"fmt"
	"strings"

	snapshots "github.com/containerd/containerd/api/services/snapshots/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// UpperDir returns the overlayfs upper directory of a snapshot, or "" if the snapshot is not an overlay.
func UpperDir(ctx context.Context, containerd grpc.ClientConnInterface, snapshotter, key string) (string, error) {
	ctx = metadata.AppendToOutgoingContext(ctx, "containerd-namespace", "k8s.io")
	reply, err := snapshots.NewSnapshotsClient(containerd).Mounts(ctx, &snapshots.MountsRequest{Snapshotter: snapshotter, Key: key})
	if err != nil {
		return "", fmt.Errorf("ask containerd for the mounts of snapshot %s: %w", key, err)
	}
	for _, mount := range reply.GetMounts() {
		for _, option := range mount.GetOptions() {
			if dir, found := strings.CutPrefix(option, "upperdir="); found {
				return dir, nil
			}
		}
	}
	return "", nil
}
