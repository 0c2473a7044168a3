package pod

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// A startTimer measures a pod's start as Kubernetes' objective for start-up latency defines it: from the pod's creation
// until the watch shows all its containers running, less the time spent on pulls and init containers.
type startTimer struct {
	// off is true once the start has been measured, and for a pod that does not count.
	off      bool
	excluded time.Duration
	// pausedAt is the time of the last sync, if a pull or an init container ran then.
	pausedAt time.Time
}

// isStateless reports whether all of a pod's volumes are made on the node. The objective covers only such pods.
func isStateless(pod *v1.Pod) bool {
	return !slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool {
		return v.EmptyDir == nil && v.ConfigMap == nil && v.Secret == nil && v.DownwardAPI == nil && v.Projected == nil
	})
}

// advance is called at each sync, with the API server's copy of the pod. It reports started once.
func (t *startTimer) advance(s *plan.State, stored *v1.Pod) (took time.Duration, started bool) {
	if t.off || stored == nil {
		return 0, false
	}
	if !t.pausedAt.IsZero() {
		t.excluded += s.Now.Sub(t.pausedAt)
	}
	if t.pausedAt = (time.Time{}); pullsOrInitializes(s) {
		t.pausedAt = s.Now
	}
	statuses := stored.Status.ContainerStatuses
	if len(statuses) == 0 || slices.ContainsFunc(statuses, func(c v1.ContainerStatus) bool { return c.State.Running == nil }) {
		return 0, false
	}
	t.off = true
	return max(0, s.Now.Sub(stored.CreationTimestamp.Time)-t.excluded), true
}

func pullsOrInitializes(s *plan.State) bool {
	for key := range s.Running {
		if key.Kind == plan.Pull {
			return true
		}
	}
	return slices.ContainsFunc(s.Last.InitContainerStatuses, func(c v1.ContainerStatus) bool {
		_, role := podspec.Container(s.Pod, c.Name)
		return role == podspec.Init && c.State.Running != nil
	})
}
