// Package status owns what the API says of a pod: the PodStatus that follows from
// what is known, and the writes that keep the API's copy equal to it.
package status

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// Context is what a status needs beyond the pod's own state.
type Context struct {
	// Runtime is the runtime's name, which prefixes container IDs.
	Runtime string
	HostIPs []string
	// RecursiveReadOnly reports whether a read-only mount is so all the way down.
	RecursiveReadOnly func(*v1.VolumeMount) bool
	Resize            Resize
}

// Resize is the node's answer to a pod's wish for other resources.
type Resize struct {
	// Reason and Message are set while the wish is not granted.
	Reason, Message string
	// Granted is the generation of the pod whose resources were last granted.
	Granted int64
}

// Compute returns a pod's status. It is a pure function.
func Compute(s *plan.State, context Context) v1.PodStatus {
	pod, ending := s.Pod, s.Ending()
	if podspec.IsTerminal(s.Last.Phase) && !anyRunning(&s.Last) && s.Stopped() {
		settled := s.Last
		settled.ObservedGeneration = pod.Generation
		return settled
	}

	status := v1.PodStatus{ObservedGeneration: pod.Generation, QOSClass: podspec.QOS(pod), StartTime: s.Last.StartTime}
	if status.StartTime == nil {
		// A static pod's start is on record only in the runtime.
		start := s.Now
		if n := len(s.Runtime.Sandboxes); n > 0 {
			start = s.Runtime.Sandboxes[n-1].CreatedAt
		}
		status.StartTime = new(stamp(start))
	}
	if s.Eviction != nil && s.Eviction.Rejected && s.Stopped() && len(s.Runtime.Containers) == 0 {
		status.Phase, status.Reason, status.Message = ending.Phase, ending.Reason, ending.Message
		return status
	}

	setAddresses(&status, s, context.HostIPs)
	setContainers(&status, s, context, ending != nil)
	status.Phase = livePhase(s)
	if ending != nil && (s.Stopped() || podspec.IsTerminal(s.Last.Phase)) {
		status.Phase, status.Reason, status.Message = ending.Phase, ending.Reason, ending.Message
		if s.Stopped() {
			closeUnstarted(&status, s)
		}
	}
	status.Conditions = conditions(&status, s, context.Resize)
	return status
}

func anyRunning(status *v1.PodStatus) bool {
	return slices.ContainsFunc(slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses),
		func(c v1.ContainerStatus) bool { return c.State.Running != nil })
}

// livePhase is Running from the moment that every app container has been started.
func livePhase(s *plan.State) v1.PodPhase {
	for i := range s.Pod.Spec.Containers {
		if s.Latest(s.Pod.Spec.Containers[i].Name) == nil {
			return v1.PodPending
		}
	}
	return v1.PodRunning
}

// setAddresses fills in the host's and the pod's addresses. A pod keeps its last
// ones until a new sandbox has others.
func setAddresses(status *v1.PodStatus, s *plan.State, hostIPs []string) {
	status.HostIP, status.HostIPs = s.Last.HostIP, s.Last.HostIPs
	if len(hostIPs) > 0 {
		status.HostIP, status.HostIPs = hostIPs[0], nil
		for _, ip := range hostIPs {
			status.HostIPs = append(status.HostIPs, v1.HostIP{IP: ip})
		}
	}

	status.PodIP, status.PodIPs = s.Last.PodIP, s.Last.PodIPs
	if ips := PodIPs(s, hostIPs); len(ips) > 0 {
		status.PodIP, status.PodIPs = ips[0], nil
		for _, ip := range ips {
			status.PodIPs = append(status.PodIPs, v1.PodIP{IP: ip})
		}
	}
}

// PodIPs returns the addresses that a pod has now: one of each family, with the
// family of the host's first address first.
func PodIPs(s *plan.State, hostIPs []string) []string {
	if s.Pod.Spec.HostNetwork {
		return hostIPs
	}
	sandbox := s.Sandbox()
	if sandbox == nil {
		return nil
	}
	sixFirst := len(hostIPs) > 0 && strings.Contains(hostIPs[0], ":")
	var kept []string
	for _, six := range []bool{sixFirst, !sixFirst} {
		for _, ip := range sandbox.IPs {
			if address, err := netip.ParseAddr(ip); err == nil && address.Unmap().Is6() == six {
				kept = append(kept, address.Unmap().String())
				break
			}
		}
	}
	return kept
}

// stamp rounds a time down to the whole seconds that the API keeps, so that a
// status compares equal to its stored copy.
func stamp(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }
