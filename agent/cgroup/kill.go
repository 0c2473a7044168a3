package cgroup

import (
	"path/filepath"

	v1 "k8s.io/api/core/v1"
)

// Kill sends SIGKILL to every process in some of a pod's containers, without calling the runtime.
// It spares the rest of the pod's cgroup, where a runtime may keep its monitor processes.
func (t *Tree) Kill(pod *v1.Pod, containerIDs []string) {
	if !t.options.PerQOS || checkUID(pod.UID) != nil {
		return
	}
	var dirs []string
	for _, id := range containerIDs {
		if dir, found := containerDir(t.dir("memory", t.cgroupOf(pod)), id); found {
			// cgroup.kill also catches processes that are forking, but needs cgroup v2 and Linux 5.14.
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
