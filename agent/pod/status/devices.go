package status

import (
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// setDeviceHealth gives each app container the health of its devices. A pod that has
// ended gives its devices back, and keeps what they were at its end: it may say why it failed.
func setDeviceHealth(status *v1.PodStatus, s *plan.State, context Context, ended bool) {
	if !s.NeedsDevices {
		return
	}
	for i := range status.ContainerStatuses {
		reported := &status.ContainerStatuses[i]
		if last := s.LastStatus(reported.Name); ended && last != nil && last.State.Running == nil && len(last.AllocatedResourcesStatus) > 0 {
			reported.AllocatedResourcesStatus = last.AllocatedResourcesStatus
		} else if context.DeviceHealth != nil {
			c, _ := podspec.Container(s.Pod, reported.Name)
			reported.AllocatedResourcesStatus = context.DeviceHealth(c)
		}
	}
}
