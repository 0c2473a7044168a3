package pod

import (
	"cmp"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/internal/podspec"
)

// ResourceCheckpoints checkpoints the allocated and the actuated resources of containers. No method blocks.
type ResourceCheckpoints interface {
	Record(uid types.UID, container string, allocated, actuated v1.ResourceRequirements)
	Recorded(uid types.UID, container string) (allocated, actuated *v1.ResourceRequirements)
	Forget(uid types.UID)
}

// checkpointSizes includes the containers that do not run yet, since one may start just as the agent stops.
func checkpointSizes(s *plan.State, sizes ResourceCheckpoints) {
	if s.Purged {
		sizes.Forget(s.Pod.UID)
	} else if s.Admitted && !s.Gone {
		for c, role := range podspec.Containers(s.Pod) {
			if role == podspec.App || role == podspec.Sidecar {
				sizes.Record(s.Pod.UID, c.Name, c.Resources, s.Actuated(c, s.Latest(c.Name)))
			}
		}
	}
}

// recoverActuated finds the resources of each running instance for which the worker has none. It takes
// them from the last status, or else from the checkpoint if an earlier agent started it, or else from the spec.
func recoverActuated(s *plan.State, sizes ResourceCheckpoints, firstSeen time.Time) {
	for c := range podspec.Containers(s.Pod) {
		instance := s.Latest(c.Name)
		if !instance.Running() || s.Local[instance.ID].Resources != nil {
			continue
		}
		resources := &c.Resources
		if lastStatusOf(s, instance).Resources != nil {
			resources = status.OwnResources(s.Pod, &s.Last, c.Name)
		} else if instance.StartedAt.Before(firstSeen) {
			_, actuated := sizes.Recorded(s.Pod.UID, c.Name)
			resources = cmp.Or(actuated, resources)
		}
		// These sources may lag behind the runtime, unless the spec has never changed.
		s.EditLocal(instance.ID, func(l *plan.LocalState) { l.Resources, l.ResourcesUncertain = resources, s.Pod.Generation > 1 })
	}
}
