package pod

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/internal/safepath"
	"keelson/probes"
)

// leastGrace is the time between SIGTERM and SIGKILL when the grace period has run out.
const leastGrace = 2 * time.Second

// preStop runs until the hook ends or the plan, at the end of the grace period, cancels it.
func (w *worker) preStop(j job) effect {
	c, _ := podspec.Container(j.pod, j.Container)
	podIP := w.podIP()
	return func(ctx context.Context) (func(), error) {
		if err := probes.PreStopHook(ctx, w.Runtime, j.pod, c, j.ID, podIP, c.Lifecycle.PreStop); err != nil && ctx.Err() == nil {
			w.log.Warn("A preStop hook failed", "container", c.Name, "err", err)
			w.warn(j.pod, c.Name, "FailedPreStopHook", "PreStopHook failed")
		}
		return func() { w.note(j.ID, func(n *plan.LocalState) { n.PreStopDone = true }) }, nil
	}
}

func (w *worker) stop(j job) effect {
	return func(ctx context.Context) (func(), error) {
		grace := max(time.Until(j.Deadline), leastGrace)
		if j.Kill {
			grace = 0
		}
		call, cancel := context.WithTimeout(ctx, grace+w.CallTimeout)
		defer cancel()
		_, err := w.Runtime.StopContainer(call, &rt.StopContainerRequest{ContainerId: j.ID, Timeout: int64(math.Ceil(grace.Seconds()))})
		if err = cri.IgnoreNotFound(err); err != nil && ctx.Err() == nil {
			w.warn(j.pod, "", "FailedKillPod", "error killing pod: stop container %s: %s", j.Container, cri.Message(err))
		}
		return nil, err
	}
}

func (w *worker) removeContainer(j job) effect {
	return func(ctx context.Context) (func(), error) {
		return nil, w.removeRun(ctx, j, findRun(j.held, j.ID))
	}
}

// removeRun deletes the files first: once the runtime forgets the run, nothing leads to them.
func (w *worker) removeRun(ctx context.Context, j job, run *cri.Container) error {
	w.Logs.Forget(run.ID) // the pool may have had it rotated before there was a worker
	if err := logs.Remove(w.LogLinksDir, j.pod.Namespace, j.pod.Name, run.Name, run.ID, run.LogPath); err != nil {
		return fmt.Errorf("remove the logs of container %s: %w", run.Name, err)
	}
	if w.ownsTerminationLog(run) {
		if err := os.Remove(run.TerminationLog); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	_, err := w.Runtime.RemoveContainer(ctx, &rt.RemoveContainerRequest{ContainerId: run.ID})
	return cri.IgnoreNotFound(err)
}

// release gives back all that a stopped pod holds, except its logs.
func (w *worker) release() effect {
	return func(ctx context.Context) (func(), error) {
		// The cgroup goes first, since that kills whatever might still use a volume.
		if err := w.Cgroups.Remove(w.uid); err != nil {
			return nil, err
		}
		if w.Resources != nil {
			w.Resources.Free(w.uid)
		}
		// A volume that will not unmount should keep nobody from the CPU and memory.
		w.ledger.release(w.uid)
		if w.Claims != nil {
			if err := w.Claims.Unprepare(ctx, w.uid); err != nil {
				return nil, err
			}
		}
		if err := w.Volumes.Release(ctx, w.uid); err != nil {
			return nil, err
		}
		w.UserNamespaces.Release(w.uid)
		w.Objects.Forget(w.uid)
		w.Images.Forget(w.uid)
		return func() { w.state.Released, w.volumes.next = true, time.Time{} }, nil
	}
}

// purge removes all that is left of a pod.
func (w *worker) purge(j job) effect {
	return func(ctx context.Context) (func(), error) {
		for _, run := range j.held.Containers {
			if err := w.removeRun(ctx, j, run); err != nil {
				return nil, err
			}
		}
		for _, sandbox := range j.held.Sandboxes {
			if _, err := w.Runtime.RemovePodSandbox(ctx, &rt.RemovePodSandboxRequest{PodSandboxId: sandbox.ID}); cri.IgnoreNotFound(err) != nil {
				return nil, err
			}
		}
		if err := errors.Join(w.removeLogs(ctx, j.pod), w.Volumes.RemovePodDir(w.uid)); err != nil {
			return nil, err
		}
		return func() { w.state.Purged = true }, nil
	}
}

// removeLogs searches for the folder unless the API has named the pod. Other names come
// from labels or files, and are not trusted to make a path.
func (w *worker) removeLogs(ctx context.Context, pod *v1.Pod) error {
	if !w.static && pod.ResourceVersion != "" {
		return safepath.RemoveAll(ctx, spec.PodLogDir(w.Spec.PodLogsDir, pod.Namespace, pod.Name, w.uid))
	}
	dirs, err := podLogDirs(w.Spec.PodLogsDir)
	for _, dir := range dirs {
		if dir.uid == w.uid {
			err = errors.Join(err, safepath.RemoveAll(ctx, filepath.Join(w.Spec.PodLogsDir, dir.name)))
		}
	}
	return err
}
