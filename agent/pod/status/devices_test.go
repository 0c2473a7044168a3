package status

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestAPodEndsOnceItsClaimsAreUnpreparedAndKeepsItsDevicesHealth(t *testing.T) {
	s, context := oneInstance(v1.RestartPolicyNever, rt.ContainerState_CONTAINER_RUNNING, 1), onNode
	s.NeedsDevices = true
	step := func(claimsHeld bool, health v1.ResourceHealthStatus, wantPhase v1.PodPhase, want v1.ResourceHealthStatus) {
		t.Helper()
		context.ClaimsHeld = claimsHeld
		context.DeviceHealth = func(*v1.Container) []v1.ResourceStatus {
			return []v1.ResourceStatus{{Resources: []v1.ResourceHealth{{Health: health}}}}
		}
		s.Last = Compute(s, context)
		if got := s.Last.ContainerStatuses[0].AllocatedResourcesStatus[0].Resources[0].Health; s.Last.Phase != wantPhase || got != want {
			t.Fatalf("the pod is %s and its device %s, want %s and %s", s.Last.Phase, got, wantPhase, want)
		}
	}
	step(true, v1.ResourceHealthStatusHealthy, v1.PodRunning, v1.ResourceHealthStatusHealthy)
	s.Runtime.Containers[0].State = rt.ContainerState_CONTAINER_EXITED
	step(true, v1.ResourceHealthStatusUnhealthy, v1.PodRunning, v1.ResourceHealthStatusUnhealthy)
	if holds(s.Last, v1.PodReady) || s.Last.ContainerStatuses[0].State.Terminated == nil {
		t.Errorf("the status hides the container's end: %+v", s.Last)
	}
	step(false, "", v1.PodFailed, v1.ResourceHealthStatusUnhealthy)
}
