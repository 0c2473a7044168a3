package pod

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/probes"
)

// The limits of a termination message, from its file and from the log.
const (
	maxMessageBytes = 4096
	maxLogBytes     = 2048
	maxLogLines     = 80
)

// observe reads the pod from the runtime.
func (w *worker) observe(ctx context.Context) error {
	s := &w.state
	_, reading := steps.Record(ctx, "runtime", "")
	w.reading.Store(reading)
	held, err := cri.Observe(ctx, w.Runtime, w.uid, s.Runtime)
	reading.End(err)
	if err != nil {
		return err
	}
	for _, run := range held.Containers {
		if run.Exited() && !slices.Contains(s.Runtime.Containers, run) {
			if message := w.terminationMessage(run); run.Message != "" && message != "" {
				run.Message += ": " + message
			} else {
				run.Message += message
			}
		}
	}
	for _, sandbox := range held.Sandboxes {
		if sandbox.Ready && !slices.Contains(s.Runtime.Sandboxes, sandbox) {
			if err := w.UserNamespaces.Adopt(w.uid, sandbox.UserNamespace); err != nil {
				w.log.Warn("Cannot record the pod's user namespace", "err", err)
			}
		}
	}
	s.Runtime, w.stale = held, false
	maps.DeleteFunc(s.Local, func(id string, _ plan.LocalState) bool { return !holds(held, id) })
	maps.DeleteFunc(s.Failures, func(_ plan.Key, f plan.Failure) bool { return f.Action.ID != "" && !holds(held, f.Action.ID) })
	return nil
}

// terminationMessage returns a container's last words.
func (w *worker) terminationMessage(run *cri.Container) string {
	var message, lost string
	if w.ownsTerminationLog(run) {
		var err error
		if message, err = readEnd(run.TerminationLog, maxMessageBytes); errors.Is(err, fs.ErrNotExist) {
			lost = "cannot read the termination message: its file was removed from the node"
		} else if err != nil {
			return fmt.Sprintf("cannot read the termination message: %v", err)
		}
	}
	if message == "" && run.ExitCode != 0 && run.TerminationMessagePolicy == v1.TerminationMessageFallbackToLogsOnError {
		var err error
		if message, err = logs.Tail(run.LogPath, maxLogLines, maxLogBytes); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Sprintf("cannot read the end of the log: %v", err)
		}
	}
	return cmp.Or(message, lost)
}

// ownsTerminationLog tells the agent's own file from a volume that the pod mounted in its place.
func (w *worker) ownsTerminationLog(run *cri.Container) bool {
	return strings.HasPrefix(run.TerminationLog, w.podPath("containers")+"/")
}

func (w *worker) podPath(names ...string) string {
	return filepath.Join(w.Spec.RootDir, "pods", string(w.uid), filepath.Join(names...))
}

// readEnd returns at most the last limit bytes of a regular file.
func readEnd(path string, limit int64) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	end, err := io.ReadAll(io.NewSectionReader(file, max(info.Size()-limit, 0), limit))
	return string(end), err
}

// attend keeps each running container probed, rotated and watched, and notes what the probes say.
func (w *worker) attend(ctx context.Context) {
	s := &w.state
	w.watchRunning(ctx)
	var targets []probes.Target
	for c, role := range podspec.Containers(s.Pod) {
		run := s.Latest(c.Name)
		if !run.Running() {
			continue
		}
		// What the API says of this very run outlives a restart of the agent.
		last := s.LastStatus(c.Name)
		if last == nil || plan.RuntimeID(last.ContainerID) != run.ID {
			last = &v1.ContainerStatus{}
		}
		if s.Local[run.ID].Resources == nil {
			resources := w.inheritedSize(c, run)
			if last.Resources != nil {
				resources = status.OwnResources(s.Pod, &s.Last, c.Name)
			}
			// The status may trail the runtime, unless the spec has never changed.
			w.note(run.ID, func(n *plan.LocalState) { n.Resources, n.ResourcesUncertain = resources, s.Pod.Generation > 1 })
		}
		if (role == podspec.App || role == podspec.Sidecar) && s.Local[run.ID].PostStartError == "" {
			targets = append(targets, probes.Target{
				Pod: s.Pod, Container: c, ContainerID: run.ID, PodIP: w.podIP(), StartedAt: run.StartedAt,
				Adopted: probes.Result{Started: last.Started != nil && *last.Started, Ready: last.Ready},
			})
		}
	}

	w.Probes.Sync(w.uid, targets, s.Termination() != nil, w.wake.Send)
	for _, target := range targets {
		result, _ := w.Probes.Result(target.ContainerID)
		w.note(target.ContainerID, func(n *plan.LocalState) {
			n.Started, n.Ready, n.FailedProbe = result.Started, result.Ready, ""
			if n.Ready && n.ReadyAt.IsZero() {
				n.ReadyAt = s.Now
			}
			if result.Failed != probes.None {
				n.FailedProbe, n.ProbeMessage = strings.ToLower(result.Failed.String()), w.Probes.Finding(target.ContainerID)
			}
		})
	}
}

// podIP returns the address that probes and hooks go to.
func (w *worker) podIP() string {
	s := &w.state
	if ips := status.PodIPs(s, w.Node.IPs()); len(ips) > 0 {
		return ips[0]
	}
	return s.Last.PodIP
}

// watchRunning covers every process of the pod, also one that the status does not show.
func (w *worker) watchRunning(ctx context.Context) {
	running := map[string]bool{}
	for _, run := range w.state.Runtime.Containers {
		if running[run.ID] = run.Running(); run.Running() && w.watched[run.ID] == nil {
			w.watch(ctx, run)
		}
	}
	for id, stop := range w.watched {
		if !running[id] {
			stop()
			w.Logs.Forget(id)
			delete(w.watched, id)
		}
	}
	w.keepExempt(ctx, len(w.watched) > 0)
}

func (w *worker) watch(ctx context.Context, run *cri.Container) {
	pod := w.state.Pod
	ctx, w.watched[run.ID] = context.WithCancel(ctx)
	w.Logs.Track(run.ID, run.LogPath)
	// An agent that died just after the start made no link.
	if !w.state.Local[run.ID].LogLinked {
		if err := logs.Link(w.LogLinksDir, pod, run.Name, run.ID, run.LogPath); err != nil {
			w.log.Warn("Cannot link a container's log", "container", run.Name, "err", err)
		}
	}
	if w.Spec.CgroupV2 && !w.Spec.SingleProcessOOMKill {
		return // the kernel kills the whole container, and its status says why
	}
	w.working.Go(func() {
		err := w.Cgroups.WatchOOM(ctx, pod, run.ID, func(int64) {
			w.warn(pod, run.Name, "ContainerOOM", "A process in container %s was killed for lack of memory", run.Name)
		})
		if err != nil && ctx.Err() == nil {
			w.log.Debug("Cannot watch a container for OOM kills", "container", run.Name, "err", err)
		}
	})
}

// holds reports whether the runtime has a container or sandbox.
func holds(pod cri.Pod, id string) bool {
	for _, sandbox := range pod.Sandboxes {
		if sandbox.ID == id {
			return true
		}
	}
	return findRun(pod, id) != nil
}

func findRun(pod cri.Pod, id string) *cri.Container {
	for _, run := range pod.Containers {
		if run.ID == id {
			return run
		}
	}
	return nil
}
