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

// ResourceCheckpoints checkpoints the allocated and the actuated resources of containers, and under the
// name "" those at pod level. No method blocks.
type ResourceCheckpoints interface {
	Record(uid types.UID, container string, allocated, actuated v1.ResourceRequirements)
	Recorded(uid types.UID, container string) (allocated, actuated *v1.ResourceRequirements)
	Forget(uid types.UID)
}

// checkpointSizes includes the containers that do not run yet, since one may start just as the agent stops.
// Only a stock that resizes at pod level counts inherited limits as actuated. Any other would take them for a resize.
func checkpointSizes(s *plan.State, sizes ResourceCheckpoints, withInherited bool) {
	if s.Purged {
		sizes.Forget(s.Pod.UID)
	}
	if s.Purged || !s.Admitted || s.Gone {
		return
	}
	if s.Pod.Spec.Resources != nil {
		sizes.Record(s.Pod.UID, "", *s.Pod.Spec.Resources, s.ActuatedPodLevel())
	}
	for c, role := range podspec.Containers(s.Pod) {
		actuated := s.Actuated(c, s.Latest(c.Name))
		if !withInherited && s.Pod.Spec.Resources != nil {
			actuated = *podspec.WithoutInherited(s.Pod, c, &actuated)
		}
		if role != podspec.Ephemeral {
			sizes.Record(s.Pod.UID, c.Name, c.Resources, actuated)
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
		if s.Cgroup == nil && s.AdoptedPodLevel == nil {
			_, actuated := sizes.Recorded(s.Pod.UID, "")
			s.AdoptedPodLevel = status.PodLevelResources(s.Pod, &s.Last, actuated)
		}
		resources := &c.Resources
		if lastStatusOf(s, instance).Resources != nil {
			resources = status.OwnResources(s.Pod, &s.Last, c.Name)
		} else if instance.StartedAt.Before(firstSeen) {
			_, actuated := sizes.Recorded(s.Pod.UID, c.Name)
			resources = cmp.Or(actuated, resources)
		}
		resources = podspec.WithInherited(cmp.Or(s.AdoptedPodLevel, s.Pod.Spec.Resources), resources)
		// These sources may lag behind the runtime, unless the spec has never changed.
		s.EditLocal(instance.ID, func(l *plan.LocalState) { l.Resources, l.ResourcesUncertain = resources, s.Pod.Generation > 1 })
	}
}
