package pod

import (
	"maps"
	"os"
	"path/filepath"
	"slices"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/poddir"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/cri/spec"
	"keelson/internal/crio"
	"keelson/internal/podspec"
)

// recoverMemory restores what an earlier agent knew: restart back-offs, pending postStart hooks and grace periods.
func recoverMemory(s *plan.State, dir poddir.Dir, stops *stopCheckpoint) {
	if len(s.Runtime.Containers) == 0 {
		return
	}
	for c := range podspec.Containers(s.Pod) {
		if backOff := s.RecoverBackOff(c.Name); backOff > 0 {
			s.BackOffs[c.Name] = backOff
		}
		if !actions.HasPostStart(c) {
			continue
		}
		// An instance appears in the status only after its hook has ended.
		if instance := plan.Instance(s.Runtime, dir.PendingPostStart(c.Name)); instance != nil && lastStatusOf(s, instance).ContainerID == "" {
			s.EditLocal(instance.ID, func(l *plan.LocalState) { l.PostStartPending = true })
		}
	}
	stops.load(s)
}

// recoverAttempts reads from their logs the restart counts of containers that the runtime no longer has: those that
// were removed to restart them all, since the status may be older, and a static pod's, which has no stored status and
// whose containers CRI-O removes at a reboot. Without the logs, the status decides.
func recoverAttempts(s *plan.State, podLogsDir string) {
	if !podspec.IsStatic(s.Pod) && (!podspec.MayRestartAll(s.Pod) || len(s.Runtime.Sandboxes) == 0) {
		return
	}
	attempts := map[string]uint32{}
	maps.Copy(attempts, s.LoggedAttempts)
	dir := spec.PodLogDir(podLogsDir, s.Pod.Namespace, s.Pod.Name, s.Pod.UID)
	for c := range podspec.Containers(s.Pod) {
		next, _ := logs.NextAttempt(filepath.Join(dir, spec.LogPath(c.Name, 0)))
		// An instance speaks for its own log, and may be one whose start is to be repeated.
		if !slices.ContainsFunc(s.Runtime.Containers, func(i *cri.Container) bool { return i.Name == c.Name && uint32(i.RestartCount)+1 >= next }) {
			attempts[c.Name] = max(attempts[c.Name], next)
		}
	}
	s.LoggedAttempts = attempts
}

// abandonPostStartHooks fails the pending hooks of the instances that must stop with their pod, their sandbox or
// all other containers.
func abandonPostStartHooks(s *plan.State) {
	for _, instance := range s.Runtime.Containers {
		if !s.Local[instance.ID].PostStartPending {
			continue
		}
		if sandbox := s.Sandbox(); sandbox == nil || sandbox.ID != instance.SandboxID || s.Termination() != nil || s.RestartingAll() {
			s.EditLocal(instance.ID, func(l *plan.LocalState) { l.PostStartPending, l.PostStartError = false, "the hook was cut short" })
		}
	}
}

// detectInterruptedStarts looks for signs of a start in the instances that are CREATED and must run at most
// once. After its own restart, containerd lists an instance as CREATED even if its process has run and exited.
func detectInterruptedStarts(s *plan.State, runtimeName string) {
	for _, instance := range s.Runtime.Containers {
		if instance.State != rt.ContainerState_CONTAINER_CREATED || !s.Local[instance.ID].StartSeen.IsZero() || !s.RunsAtMostOnce(instance.Name) {
			continue
		}
		if _, starting := s.Running[plan.Key{Kind: plan.Start, Subject: instance.Name}]; !starting && !neverStarted(s, instance, runtimeName) {
			s.EditLocal(instance.ID, func(l *plan.LocalState) { l.StartSeen = s.Now })
		}
	}
}

// neverStarted is true only if it is certain that a created instance has had no process.
func neverStarted(s *plan.State, instance *cri.Container, runtimeName string) bool {
	// A power cut, which ends the sandbox, can lose every sign of a start.
	if !slices.ContainsFunc(s.Runtime.Sandboxes, func(s *cri.Sandbox) bool { return s.ID == instance.SandboxID && s.Ready }) {
		return false
	}
	// CRI-O creates the log with the container, and reads the state from the OCI runtime.
	if runtimeName == crio.Name {
		return true
	}
	// containerd creates the log before it starts the process. The folder's time shows a log that was created and removed.
	folder, err := os.Lstat(filepath.Dir(instance.LogPath))
	_, noLog := os.Lstat(instance.LogPath)
	return err == nil && !folder.ModTime().After(instance.CreatedAt) && os.IsNotExist(noLog)
}
