package actions

import (
	"context"
	"errors"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/volumes"
	"keelson/volumes/csi"
)

// Mount sets up the pod's volumes, or refreshes their content.
type Mount struct {
	SyncVolumes func(context.Context, *v1.Pod) (next time.Time, err error)
	Events      Events
	// Reject fails a pod whose volume the node has no room for, so that its controller makes one for another node.
	Reject func(uid types.UID, reason, message string)
}

func (a *Mount) Run(ctx context.Context, r Request) (Update, error) {
	next, err := a.SyncVolumes(ctx, r.Pod)
	if err == nil {
		return func(m *plan.Memory) {
			m.Mounted, m.VolumesSynced, m.RefreshVolumesAt = true, r.State.VolumeChanges, next
		}, nil
	}
	if errors.Is(err, csi.ErrAttachLimit) && r.State.Sandbox() == nil {
		a.Reject(r.Pod.UID, "VolumeAttachmentLimitExceeded", err.Error())
		return nil, err
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok && ctx.Err() == nil {
		for _, each := range joined.Unwrap() {
			if failed, ok := errors.AsType[*volumes.Error](each); ok && failed.Device {
				a.Events.Warning(r.Pod, "", "FailedMapVolume", "MapVolume.MapPodDevice failed for volume %q : %v", failed.Volume, failed.Err)
			} else if ok {
				a.Events.Warning(r.Pod, "", "FailedMount", "MountVolume.SetUp failed for volume %q : %v", failed.Volume, failed.Err)
			}
		}
	}
	return nil, err
}
