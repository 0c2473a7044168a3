package admission

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// AdmittedPods is the set of pods that hold resources on the node. It keeps a running total of their
// requests, so that the cost of a check does not grow with their number. The zero value is empty.
type AdmittedPods struct {
	pods map[types.UID]*v1.Pod
	used amounts
	// ports has an entry for each pod that uses host ports.
	ports map[types.UID][]v1.ContainerPort
}

// Set adds a pod, or replaces its last version. The pod must not change afterwards.
func (t *AdmittedPods) Set(pod *v1.Pod) {
	if t.pods[pod.UID] == pod {
		return
	}
	if t.pods == nil {
		*t = AdmittedPods{map[types.UID]*v1.Pod{}, amounts{}, map[types.UID][]v1.ContainerPort{}}
	}
	t.Remove(pod.UID)
	t.pods[pod.UID] = pod
	t.used.add(pod, 1)
	if ports := hostPorts(pod); len(ports) > 0 {
		t.ports[pod.UID] = ports
	}
}

// Remove does nothing for a pod that is not in the set.
func (t *AdmittedPods) Remove(uid types.UID) {
	if pod := t.pods[uid]; pod != nil {
		t.used.add(pod, -1)
		delete(t.pods, uid)
		delete(t.ports, uid)
	}
}

// except returns the pods other than this one.
func (t *AdmittedPods) except(pod *v1.Pod) []*v1.Pod {
	return slices.DeleteFunc(slices.Collect(maps.Values(t.pods)), func(other *v1.Pod) bool { return other.UID == pod.UID })
}

// requestsExcept returns the total requests of the pods other than this one.
func (t *AdmittedPods) requestsExcept(pod *v1.Pod) amounts {
	used := maps.Clone(t.used)
	if own := t.pods[pod.UID]; own != nil {
		used.add(own, -1)
	}
	return used
}

func (a amounts) add(pod *v1.Pod, times int64) {
	for name, n := range requests(pod) {
		a[name] += times * n
	}
}
