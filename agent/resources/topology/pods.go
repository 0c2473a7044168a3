package topology

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/podspec"
)

// EffectiveRequest returns the most that a pod's containers request at one time. An init
// container runs together with the sidecars before it, and with nothing else.
func EffectiveRequest[T int | uint64](pod *v1.Pod, request func(*v1.Container) T) T {
	var longRunning, peak T
	for c, role := range podspec.Containers(pod) {
		switch role {
		case podspec.Init:
			peak = max(peak, longRunning+request(c))
		case podspec.Sidecar, podspec.App:
			longRunning += request(c)
		}
	}
	return max(peak, longRunning)
}

// IsTerminating reports whether a pod is about to free its resources: it is deleted, finished or no longer active.
func IsTerminating(active []*v1.Pod, uid types.UID) bool {
	return !slices.ContainsFunc(active, func(pod *v1.Pod) bool {
		return pod.UID == uid && pod.DeletionTimestamp == nil && !podspec.IsTerminal(pod.Status.Phase)
	})
}
