package pod

import (
	"os"
	"path/filepath"
	"slices"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
)

// noteStarts looks for signs of a start in the containers that are listed as created. After
// its own restart containerd lists one so even if its process has run, and is gone.
func (w *worker) noteStarts() {
	s := &w.state
	for _, run := range s.Runtime.Containers {
		if run.State != rt.ContainerState_CONTAINER_CREATED || !s.Local[run.ID].StartSeen.IsZero() || !s.RunsAtMostOnce(run.Name) {
			continue
		}
		if _, starting := s.Running[plan.Key{Kind: plan.Start, Subject: run.Name}]; !starting && !w.neverStarted(run) {
			w.note(run.ID, func(n *plan.LocalState) { n.StartSeen = s.Now })
		}
	}
}

// neverStarted is true only if it is certain that a created container has had no process.
func (w *worker) neverStarted(run *cri.Container) bool {
	// A power cut, which ends the sandbox, can take every sign of a start with it.
	if !slices.ContainsFunc(w.state.Runtime.Sandboxes, func(s *cri.Sandbox) bool { return s.ID == run.SandboxID && s.Ready }) {
		return false
	}
	// CRI-O makes the log with the container, and reads the state from the OCI runtime.
	if w.RuntimeName == "cri-o" {
		return true
	}
	// containerd makes the log before it starts the process. The folder's time shows one that was made and removed.
	folder, err := os.Lstat(filepath.Dir(run.LogPath))
	_, noLog := os.Lstat(run.LogPath)
	return err == nil && !folder.ModTime().After(run.CreatedAt) && os.IsNotExist(noLog)
}
