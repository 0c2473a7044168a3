package admission

import (
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	podresource "k8s.io/component-helpers/resource"

	"keelson/internal/podspec"
)

// amounts are CPU in millicores, and everything else in whole units.
type amounts map[v1.ResourceName]int64

func amount(name v1.ResourceName, q resource.Quantity) int64 {
	if name == v1.ResourceCPU {
		return q.MilliValue()
	}
	return q.Value()
}

// requests returns a pod's requests, including one of the node's pod count.
func requests(pod *v1.Pod) amounts {
	all := amounts{}
	for name, q := range podresource.PodRequests(podspec.WithoutClaimed(pod), podresource.PodResourcesOptions{}) {
		all[name] = amount(name, q)
	}
	all[v1.ResourcePods] = 1
	return all
}

func (a amounts) add(pod *v1.Pod, times int64) {
	for name, n := range requests(pod) {
		a[name] += times * n
	}
}

// A shortage is a resource of which a pod requests more than is free.
type shortage struct {
	name                      v1.ResourceName
	requested, used, capacity int64
}

func (s shortage) String() string {
	return fmt.Sprintf("Node didn't have enough resource: %s, requested: %d, used: %d, capacity: %d", s.name, s.requested, s.used, s.capacity)
}

// shortages lists what the node lacks for a pod, in the order in which it is reported.
func shortages(pod *v1.Pod, others *AdmittedPods, node *v1.Node) []shortage {
	requested, used := requests(pod), maps.Clone(others.used)
	if own := others.pods[pod.UID]; own != nil {
		used.add(own, -1)
	}
	names := []v1.ResourceName{v1.ResourcePods, v1.ResourceCPU, v1.ResourceMemory, v1.ResourceEphemeralStorage}
	for _, name := range slices.Sorted(maps.Keys(requested)) {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	var short []shortage
	for _, name := range names {
		allocatable, listed := node.Status.Allocatable[name]
		if podspec.IsExtended(name) {
			// An extended resource that the Node does not list is cluster-level, and a scheduler extender
			// accounts for it. Devices are unhealthy while their plugin restarts, and absent for a while after
			// a reboot, so device allocation decides whether to wait for them.
			if !listed || pod.Status.StartTime != nil {
				continue
			}
			if capacity := node.Status.Capacity[name]; capacity.Cmp(allocatable) > 0 {
				allocatable = capacity
			}
		}
		if capacity := amount(name, allocatable); requested[name] > 0 && requested[name] > capacity-used[name] {
			short = append(short, shortage{name, requested[name], used[name], capacity})
		}
	}
	return short
}

// AdmittedPods is the set of pods that hold resources on the node. It keeps a running total of their
// requests, so that the cost of a check does not grow with their number. The zero value is empty.
type AdmittedPods struct {
	pods map[types.UID]*v1.Pod
	used amounts
	// ports has an entry for each pod that uses host ports.
	ports map[types.UID][]v1.ContainerPort
}

// Set adds a pod, or replaces its last version. The pod must not change afterwards.
func (a *AdmittedPods) Set(pod *v1.Pod) {
	if a.pods[pod.UID] == pod {
		return
	}
	if a.pods == nil {
		*a = AdmittedPods{map[types.UID]*v1.Pod{}, amounts{}, map[types.UID][]v1.ContainerPort{}}
	}
	a.Remove(pod.UID)
	a.pods[pod.UID] = pod
	a.used.add(pod, 1)
	if ports := hostPorts(pod); len(ports) > 0 {
		a.ports[pod.UID] = ports
	}
}

// Remove does nothing for a pod that is not in the set.
func (a *AdmittedPods) Remove(uid types.UID) {
	if pod := a.pods[uid]; pod != nil {
		a.used.add(pod, -1)
		delete(a.pods, uid)
		delete(a.ports, uid)
	}
}
