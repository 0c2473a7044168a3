package cgroup

import (
	"os"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// Restore makes a pod's cgroup again if it has been removed, which it can be whenever it has
// no process. The runtime would make it too, but with no limits.
func (t *Tree) Restore(pod *v1.Pod) error {
	if !t.options.PerQOS {
		return nil
	}
	n := t.nameOf(podspec.QOS(pod), pod.UID)
	for _, controller := range []string{"cpu", "memory", "pids", "hugetlb"} {
		if _, err := os.Stat(t.dir(controller, n)); t.mounts.byController[controller] != "" && err != nil {
			t.mu.Lock()
			delete(t.applied, pod.UID)
			t.mu.Unlock()
			return t.Ensure(pod)
		}
	}
	return nil
}
