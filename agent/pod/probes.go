package pod

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/internal/version"
	"keelson/probes"
)

// syncProbes has the pod's running containers probed, and copies the results into the state.
func syncProbes(s *plan.State, prober Probes, hostIPs []string, release *version.Current, wake func()) {
	podIP := s.Last.PodIP
	if ips := status.PodIPs(s, hostIPs); len(ips) > 0 {
		podIP = ips[0]
	}
	var targets []probes.Target
	for c, role := range podspec.Containers(s.Pod) {
		instance := s.Latest(c.Name)
		if instance.Running() && (role == podspec.App || role == podspec.Sidecar) && s.Local[instance.ID].PostStartError == "" {
			// After a restart of the agent, the probes start from the results in the last status.
			last := lastStatusOf(s, instance)
			targets = append(targets, probes.Target{
				Pod: s.Pod, Container: c, ContainerID: instance.ID, PodIP: podIP, StartedAt: instance.StartedAt, Release: release,
				Adopted: probes.Result{Started: ptr.Deref(last.Started, false), Ready: last.Ready},
			})
		}
	}

	prober.Sync(s.Pod.UID, targets, s.Termination() != nil, wake)
	for _, target := range targets {
		result, _ := prober.Result(target.ContainerID)
		s.EditLocal(target.ContainerID, func(l *plan.LocalState) {
			l.Started, l.Ready, l.FailedProbe = result.Started, result.Ready, ""
			if l.Ready && l.ReadyAt.IsZero() {
				l.ReadyAt = s.Now
			}
			if result.Failed != probes.None {
				l.FailedProbe, l.ProbeMessage = strings.ToLower(result.Failed.String()), prober.FailureMessage(target.ContainerID)
			}
		})
	}
}

// lastStatusOf returns the last status of an instance's container if that describes this instance, and else an empty one.
func lastStatusOf(s *plan.State, instance *cri.Container) *v1.ContainerStatus {
	if last := s.LastStatus(instance.Name); last != nil && plan.RuntimeID(last.ContainerID) == instance.ID {
		return last
	}
	return &v1.ContainerStatus{}
}
