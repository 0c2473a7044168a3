package pod

import (
	"errors"
	"os"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/poddir"
	"keelson/cri"
	"keelson/internal/podspec"
)

// lacksFiles reports whether restoreFiles has work to do. Any goroutine may call it.
func (w *worker) lacksFiles() bool {
	v := w.snapshot.Load()
	running := slices.ContainsFunc(v.runtime.Containers, (*cri.Container).Running)
	return running && (w.dir.Lacks(poddir.HostsFile) || podspec.HasUserNamespace(v.pod) && w.dir.Lacks(poddir.UserNamespaceFile))
}

// restoreFiles writes a running pod's hosts file and the record of its user namespace again, if they have been removed.
func (w *worker) restoreFiles(pod *v1.Pod) {
	s, due := &w.state, w.checkFiles
	w.checkFiles = false
	sandbox := s.Sandbox()
	if !due || !slices.ContainsFunc(s.Runtime.Containers, (*cri.Container).Running) || sandbox == nil || s.Gone {
		return
	}
	err := errors.Join(os.MkdirAll(w.dir.Path(), 0o750), w.deps.UserNamespaces.Adopt(w.uid, sandbox.UserNamespace))
	// A hosts file that exists may have the pod's own edits.
	if w.dir.Lacks(poddir.HostsFile) {
		_, failed := w.dir.WriteHosts(pod, w.deps.DNS.ClusterDomain)
		err = errors.Join(err, failed)
	}
	if err != nil {
		w.log.Warn("Cannot put back a pod's files", "err", err)
	}
}
