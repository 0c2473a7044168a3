package cgroup

import (
	"errors"
	"io/fs"
	"os"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// Lost reports whether a pod's cgroup has been removed, as it can be whenever it has no process.
// The next Ensure then makes it again. The runtime would make it too, but with no limits.
func (t *Tree) Lost(pod *v1.Pod) bool {
	if !t.options.PerQOS {
		return false
	}
	n := t.nameOf(podspec.QOS(pod), pod.UID)
	for _, controller := range []string{"cpu", "memory", "pids", "hugetlb"} {
		if t.mounts.byController[controller] == "" {
			continue
		}
		if _, err := os.Stat(t.dir(controller, n)); errors.Is(err, fs.ErrNotExist) {
			t.mu.Lock()
			delete(t.applied, pod.UID)
			t.mu.Unlock()
			return true
		}
	}
	return false
}
