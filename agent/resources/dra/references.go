package dra

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// A reference ties a pod to one ResourceClaim.
type reference struct {
	// name is the ResourceClaim's.
	name string
	// entry is the claim's name in spec.resourceClaims. It is empty for the scheduler's claim for extended resources.
	entry string
	// generated is true of a claim that was made from a template, and so must be owned by the pod.
	generated bool
}

// references lists a pod's claims. If one has not been made from its template yet, it lists the others, with an error.
func references(pod *v1.Pod) (all []reference, err error) {
	for _, entry := range pod.Spec.ResourceClaims {
		name := entry.ResourceClaimName
		if name == nil {
			made := pod.Status.ResourceClaimStatuses
			if i := slices.IndexFunc(made, func(status v1.PodResourceClaimStatus) bool { return status.Name == entry.Name }); i >= 0 {
				name = made[i].ResourceClaimName // nil if the pod turned out to need no claim
			} else {
				err = fmt.Errorf("claim %q: ResourceClaim not created yet", entry.Name)
			}
		}
		if ptr.Deref(name, "") != "" {
			all = append(all, reference{name: *name, entry: entry.Name, generated: entry.ResourceClaimName == nil})
		}
	}
	if extended := pod.Status.ExtendedResourceClaimStatus; extended != nil {
		all = append(all, reference{name: extended.ResourceClaimName})
	}
	return all, err
}

// requestsOf lists the claim's requests that a container uses; "" stands for all.
func (r reference) requestsOf(pod *v1.Pod, container *v1.Container) (requests []string) {
	if r.entry != "" {
		for _, use := range container.Resources.Claims {
			if use.Name == r.entry {
				requests = append(requests, use.Request)
			}
		}
		return requests
	}
	for _, mapping := range pod.Status.ExtendedResourceClaimStatus.RequestMappings {
		if amount := container.Resources.Requests[v1.ResourceName(mapping.ResourceName)]; mapping.ContainerName == container.Name && !amount.IsZero() {
			requests = append(requests, mapping.RequestName)
		}
	}
	return requests
}

// serves reports whether a device belongs to a request of its claim; "" means all requests. A
// driver may name the chosen subrequest, as in "gpu/large".
func (d device) serves(request string) bool {
	return request == "" || len(d.RequestNames) == 0 || slices.ContainsFunc(d.RequestNames, func(name string) bool {
		return name == request || strings.HasPrefix(name, request+"/")
	})
}

// devicesFor yields the devices of some requests and their drivers, in the order of the drivers' names.
func (claim *claimInfo) devicesFor(requests ...string) iter.Seq2[string, device] {
	return func(yield func(string, device) bool) {
		for _, driver := range slices.Sorted(maps.Keys(claim.DriverState)) {
			for _, d := range claim.DriverState[driver].Devices {
				if slices.ContainsFunc(requests, d.serves) && !yield(driver, d) {
					return
				}
			}
		}
	}
}
