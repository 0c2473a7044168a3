package cgroup

import (
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// Kill sends SIGKILL to all that runs in some of a pod's containers, without the runtime's help. It looks
// only below the pod's own cgroup, and spares the rest of that: a runtime may keep its monitors there.
func (t *Tree) Kill(pod *v1.Pod, containerIDs []string) {
	if !t.options.PerQOS || checkUID(pod.UID) != nil {
		return
	}
	var dirs []string
	for _, id := range containerIDs {
		if dir, found := containerDir(t.dir("memory", t.nameOf(podspec.QOS(pod), pod.UID)), id); found {
			// No fork outruns this, but only cgroup v2 has it, since Linux 5.14.
			_ = t.kernel.Write(filepath.Join(dir, "cgroup.kill"), "1")
			dirs = append(dirs, dir)
		}
	}
	for range killRounds {
		var pids []int
		for _, dir := range dirs {
			pids = append(pids, processes(dir)...)
		}
		kill(pids)
	}
}
