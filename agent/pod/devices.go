package pod

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/allocation"
	"keelson/internal/podspec"
)

// DeviceHealth knows the health of one kind of devices. It calls Pool.StatusChanged when that changes.
type DeviceHealth interface {
	// Health does no I/O. pod has the last published status.
	Health(pod *v1.Pod, c *v1.Container) []v1.ResourceStatus
}

// StatusChanged has a pod compute its status again.
func (p *Pool) StatusChanged(uid types.UID) { p.notify(uid, 0) }

// deviceHealth returns the health of a container's devices.
func (w *worker) deviceHealth(c *v1.Container) (all []v1.ResourceStatus) {
	pod := w.currentPod()
	for _, source := range w.deps.DeviceHealth {
		all = append(all, source.Health(pod, c)...)
	}
	return all
}

// rejectIfLostWithPlugin gives stock's reason to a pod that fails because a reboot took its sandbox, if its device
// plugin is not back either. Tools that clear away such pods look for that reason.
func (w *worker) rejectIfLostWithPlugin() {
	s := &w.state
	if w.recovered || !s.NeedsDevices || !s.FailsWithoutSandbox() {
		return
	}
	if reason, message := w.deps.PluginAbsent(s.Pod); reason != "" {
		s.Eviction = allocation.Rejection(reason, message)
		w.allocator.Evict(w.uid, s.Eviction)
	}
}

// holdsClaims reports whether a driver may still have to unprepare one of the pod's claims.
func (w *worker) holdsClaims() bool {
	return podspec.HasClaims(w.state.Pod) && w.deps.Claims != nil && w.deps.Claims.Holds(w.uid)
}
