package publisher

import (
	"bytes"
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// ownedByNode reports whether the node alone writes conditions of a type.
func ownedByNode(kind v1.PodConditionType) bool {
	return slices.Contains([]v1.PodConditionType{
		v1.PodScheduled, v1.PodReadyToStartContainers, v1.PodInitialized, v1.ContainersReady, v1.PodReady,
		v1.PodResizePending, v1.PodResizeInProgress, v1.AllContainersRestarting,
	}, kind)
}

// merge returns the status to store: the node's fields from local, and those of
// other writers, such as readiness gates and resource claims, from stored.
func merge(stored, local *v1.PodStatus) v1.PodStatus {
	merged := *stored
	merged.ObservedGeneration = local.ObservedGeneration
	// The class cannot be changed, and a mirror pod's differs if admission has given it resources.
	merged.QOSClass, merged.StartTime = cmp.Or(stored.QOSClass, local.QOSClass), local.StartTime
	merged.HostIP, merged.HostIPs = local.HostIP, local.HostIPs
	merged.PodIP, merged.PodIPs = local.PodIP, local.PodIPs
	merged.Resources, merged.AllocatedResources = local.Resources, local.AllocatedResources
	merged.InitContainerStatuses = local.InitContainerStatuses
	merged.ContainerStatuses = local.ContainerStatuses
	merged.EphemeralContainerStatuses = local.EphemeralContainerStatuses
	// Whoever set a reason keeps it until the phase moves on.
	if local.Phase != stored.Phase || local.Reason != "" {
		merged.Phase, merged.Reason, merged.Message = local.Phase, local.Reason, local.Message
	}

	mine := slices.DeleteFunc(slices.Clone(local.Conditions), func(c v1.PodCondition) bool {
		return !ownedByNode(c.Type) && (c.Type != v1.DisruptionTarget || podspec.IsTerminal(stored.Phase))
	})
	theirs := slices.DeleteFunc(slices.Clone(stored.Conditions), func(c v1.PodCondition) bool {
		return ownedByNode(c.Type) || podspec.Condition(mine, c.Type) != nil
	})
	merged.Conditions = append(theirs, mine...)
	// The order of conditions has no meaning, so a difference in it must not cause a write.
	if len(merged.Conditions) == len(stored.Conditions) {
		position := func(c v1.PodCondition) int {
			return slices.IndexFunc(stored.Conditions, func(other v1.PodCondition) bool { return other.Type == c.Type })
		}
		slices.SortStableFunc(merged.Conditions, func(a, b v1.PodCondition) int { return position(a) - position(b) })
	}
	return merged
}

// upToDate reports whether the node's fields of stored are those of local.
func upToDate(stored, local *v1.PodStatus) bool {
	merged := merge(stored, local)
	return equal(&merged, stored)
}

// equal reports whether the API server would store two statuses alike. It runs in each sync of each pod, and
// encoding costs a fraction of a comparison by reflection.
func equal(a, b *v1.PodStatus) bool {
	first, firstErr := a.Marshal()
	second, secondErr := b.Marshal()
	return firstErr == nil && secondErr == nil && bytes.Equal(first, second)
}
