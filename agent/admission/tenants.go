package admission

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Tenants are pods that take up room on a node. Their total is kept as they come and
// go, so that judging one more pod costs the same however many there are. The zero value has none.
type Tenants struct {
	pods map[types.UID]*v1.Pod
	used amounts
	// ports has only the pods that hold some.
	ports map[types.UID][]v1.ContainerPort
}

// Set adds a pod, or replaces its last version. The pod must not change afterwards.
func (t *Tenants) Set(pod *v1.Pod) {
	if t.pods[pod.UID] == pod {
		return
	}
	if t.pods == nil {
		*t = Tenants{map[types.UID]*v1.Pod{}, amounts{}, map[types.UID][]v1.ContainerPort{}}
	}
	t.Remove(pod.UID)
	t.pods[pod.UID] = pod
	t.used.add(pod, 1)
	if ports := hostPorts(pod); len(ports) > 0 {
		t.ports[pod.UID] = ports
	}
}

// Remove takes a pod out, if it is there.
func (t *Tenants) Remove(uid types.UID) {
	if pod := t.pods[uid]; pod != nil {
		t.used.add(pod, -1)
		delete(t.pods, uid)
		delete(t.ports, uid)
	}
}

// except returns all but a pod itself.
func (t *Tenants) except(pod *v1.Pod) []*v1.Pod {
	return slices.DeleteFunc(slices.Collect(maps.Values(t.pods)), func(other *v1.Pod) bool { return other.UID == pod.UID })
}

// requestsExcept returns what all but a pod itself have asked for.
func (t *Tenants) requestsExcept(pod *v1.Pod) amounts {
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
