package actions

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
)

// Release frees all that a stopped pod holds on the node, except its dead containers and their logs.
type Release struct {
	Cgroups   interface{ Remove(types.UID) error }
	Resources interface{ Free(types.UID) }
	Allocator interface{ Release(types.UID) }
	Claims    interface {
		Unprepare(context.Context, types.UID) error
	}
	TearDownVolumes func(context.Context, types.UID) error
	UserNamespaces  interface{ Release(types.UID) }
	Objects         interface{ Forget(types.UID) }
	Images          interface{ Forget(types.UID) }
}

func (a *Release) Run(ctx context.Context, r Request) (Update, error) {
	uid := r.Pod.UID
	// The cgroup goes first, since that kills whatever might still use a volume.
	if err := a.Cgroups.Remove(uid); err != nil {
		return nil, err
	}
	a.Resources.Free(uid)
	// Before the volumes, so that one that does not unmount keeps no other pod from the CPU and memory.
	a.Allocator.Release(uid)
	if a.Claims != nil {
		if err := a.Claims.Unprepare(ctx, uid); err != nil {
			return nil, err
		}
	}
	if err := a.TearDownVolumes(ctx, uid); err != nil {
		return nil, err
	}
	a.UserNamespaces.Release(uid)
	a.Objects.Forget(uid)
	a.Images.Forget(uid)
	return func(m *plan.Memory) { m.Released, m.RefreshVolumesAt = true, time.Time{} }, nil
}
