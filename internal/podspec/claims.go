package podspec

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
)

// HasClaims reports whether a pod has ResourceClaims: its own, or the one that the scheduler made for its extended resources.
func HasClaims(pod *v1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil
}

// WithoutClaimed returns a pod less the requests and limits for extended resources that the scheduler met with a
// ResourceClaim. Those take nothing from the Node's capacity or from a device plugin, even one with the same name.
func WithoutClaimed(pod *v1.Pod) *v1.Pod {
	claim := pod.Status.ExtendedResourceClaimStatus
	if claim == nil {
		return pod
	}
	rest := *pod
	rest.Spec.InitContainers, rest.Spec.Containers = slices.Clone(pod.Spec.InitContainers), slices.Clone(pod.Spec.Containers)
	for _, mapping := range claim.RequestMappings {
		name := v1.ResourceName(mapping.ResourceName)
		if c, role := Container(&rest, mapping.ContainerName); c != nil && role != Ephemeral && isClaimable(name) {
			c.Resources.Requests, c.Resources.Limits = maps.Clone(c.Resources.Requests), maps.Clone(c.Resources.Limits)
			delete(c.Resources.Requests, name)
			delete(c.Resources.Limits, name)
		}
	}
	return &rest
}

// isClaimable is true of an extended resource, and of the name that every DeviceClass has without asking for one.
func isClaimable(name v1.ResourceName) bool {
	return IsExtended(name) || strings.HasPrefix(string(name), resourcev1.ResourceDeviceClassPrefix)
}
