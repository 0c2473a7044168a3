package pod

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
	"keelson/internal/podspec"
)

// Sizes remembers, for the agent that runs next, what containers were granted and given. No method blocks.
type Sizes interface {
	Record(uid types.UID, container string, allocated, actuated v1.ResourceRequirements)
	Recorded(uid types.UID, container string) (allocated, actuated *v1.ResourceRequirements)
	Forget(uid types.UID)
}

// recordSizes includes containers that do not run yet: one may start just as the agent stops.
func (w *worker) recordSizes() {
	switch s := &w.state; {
	case w.Sizes == nil:
	case s.Purged:
		w.Sizes.Forget(w.uid)
	case s.Admitted && !s.Gone:
		for c, role := range podspec.Containers(s.Pod) {
			if role == podspec.App || role == podspec.Sidecar {
				w.Sizes.Record(w.uid, c.Name, c.Resources, s.Actuated(c, s.Latest(c.Name)))
			}
		}
	}
}

// inheritedSize returns the size of a run that no status describes: what the agent
// before recorded, if the run is one of its own, and otherwise the spec's.
func (w *worker) inheritedSize(c *v1.Container, run *cri.Container) *v1.ResourceRequirements {
	if w.Sizes != nil && run.StartedAt.Before(w.seen) {
		if _, actuated := w.Sizes.Recorded(w.uid, c.Name); actuated != nil {
			return actuated
		}
	}
	return &c.Resources
}

// inheritedGrant returns what the agent before had granted a container, or nil.
func (s *Settings) inheritedGrant(uid types.UID, container string) (allocated *v1.ResourceRequirements) {
	if s.Sizes != nil {
		allocated, _ = s.Sizes.Recorded(uid, container)
	}
	return allocated
}
