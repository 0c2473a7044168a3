// Package status computes a pod's PodStatus from its plan.State. It does no I/O and reads no clock. Stock's
// counterpart is generateAPIPodStatus.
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
	// RecursiveReadOnly reports whether a read-only mount is recursively read-only.
	RecursiveReadOnly func(*v1.VolumeMount) bool
	Resize            Resize
	// DeviceHealth returns the health of a container's devices.
	DeviceHealth func(*v1.Container) []v1.ResourceStatus
	// ClaimsHeld is true while a driver may have one of the pod's ResourceClaims prepared.
	ClaimsHeld bool
	// PodResources is true if the status has the resources of the pod as a whole.
	PodResources bool
	// Standalone is true of a node that belongs to no cluster. Its pods' start time is when this process took them on.
	Standalone bool
}

// Resize is the state of a pod's request for other resources.
type Resize struct {
	// Reason and Message are set while the request is deferred or infeasible.
	Reason, Message string
	// AllocatedGeneration is the generation of the pod whose resources were last allocated.
	AllocatedGeneration int64
	// Desired is the newest spec as it is, whatever is allocated to it.
	Desired *v1.Pod
	// These label metrics: what makes the request infeasible, and what made room for it once it is granted.
	Obstacle, GrantedAfter string
}

// Compute returns a pod's status.
func Compute(s *plan.State, context Context) v1.PodStatus {
	pod, termination := s.Pod, s.Termination()
	if podspec.IsTerminal(s.Last.Phase) && !anyRunning(&s.Last) && s.Stopped() {
		final := s.Last
		final.ObservedGeneration = pod.Generation
		return final
	}

	status := v1.PodStatus{ObservedGeneration: pod.Generation, QOSClass: podspec.QOS(pod), StartTime: s.Last.StartTime}
	if status.StartTime == nil {
		// The start time of a static pod survives a restart of the agent only in the runtime.
		start := s.Now
		if created, known := s.FirstSandboxAt(); known && !context.Standalone {
			start = created
		}
		status.StartTime = new(apiTime(start))
	}
	if s.Eviction != nil && s.Eviction.Rejected && s.Stopped() && len(s.Runtime.Containers) == 0 {
		status.Phase, status.Reason, status.Message = termination.Phase, termination.Reason, termination.Message
		return status
	}

	setAddresses(&status, s, context.HostIPs)
	setContainers(&status, s, context, termination != nil)
	setDeviceHealth(&status, s, context, termination != nil && s.Stopped())
	status.Phase = v1.PodRunning
	if pending(s, &status) {
		status.Phase = v1.PodPending
	}
	// A terminal phase lets the control plane give the devices of the pod's claims to another pod.
	if termination != nil && (s.Stopped() && !context.ClaimsHeld || podspec.IsTerminal(s.Last.Phase)) {
		status.Phase, status.Reason, status.Message = termination.Phase, termination.Reason, termination.Message
		if s.Stopped() {
			terminateUnstarted(&status, s)
		}
	}
	if context.PodResources {
		setPodResources(&status, s)
	}
	status.Conditions = conditions(&status, s, context.Resize)
	return status
}

// pending reports whether an app container has never been started, or an init container runs again, as in a new sandbox.
func pending(s *plan.State, status *v1.PodStatus) bool {
	return slices.ContainsFunc(s.Pod.Spec.Containers, func(c v1.Container) bool {
		// A static pod's logs count its runs before a reboot too, and its status has none of those.
		return s.NextAttempt(c.Name) == 0 || podspec.IsStatic(s.Pod) && s.Latest(c.Name) == nil && s.Last.Phase != v1.PodRunning
	}) ||
		slices.ContainsFunc(status.InitContainerStatuses, func(c v1.ContainerStatus) bool {
			if c.State.Running == nil {
				return false
			}
			init, _ := podspec.Container(s.Pod, c.Name)
			return !podspec.IsSidecar(init)
		})
}

func anyRunning(status *v1.PodStatus) bool {
	return slices.ContainsFunc(slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses),
		func(c v1.ContainerStatus) bool { return c.State.Running != nil })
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

// apiTime rounds a time down to the whole seconds that the API keeps, so that a
// status compares equal to its stored copy.
func apiTime(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }
