package pod

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

// start creates a container, unless the job names one that only lacks its start,
// starts it, and runs its postStart hook.
func (w *worker) start(j job) effect {
	s := &w.state
	c, _ := podspec.Container(j.pod, j.Container)
	if findRun(j.held, j.ID).Running() {
		return w.resumePostStart(j, c)
	}
	image := w.images[c.Name]
	_, retry := s.FailureOf(j.Action)
	var nextDelay time.Duration
	if previous := s.Latest(c.Name); previous != nil {
		nextDelay = plan.NextBackOff(s.BackOff(c, previous), s.MaxBackOff)
	}

	// A container keeps the size that it was created with.
	resources, terminationLog := &c.Resources, ""
	if found := findRun(j.held, j.ID); found != nil {
		resources = s.Local[j.ID].Resources
		if w.ownsTerminationLog(found) {
			terminationLog = found.TerminationLog
		}
	}

	return func(ctx context.Context) (func(), error) {
		id, note, ran := j.ID, plan.LocalState{Resources: resources, PostStartPending: j.ID != "" && hasPostStart(c)}, false
		commit := func() {
			delete(s.Images, c.Name)
			delete(w.images, c.Name)
			if id != "" {
				s.Local[id] = note
			}
			if ran {
				s.BackOffs[c.Name] = nextDelay
			}
		}
		w.Metrics.containerTried(j)
		if w.optsOut(j.pod) {
			if err := w.exempt(ctx, j.sandbox); err != nil {
				return commit, w.startFailure(j, socketHookFailure, cmp.Or(ctx.Err(), err))
			}
		}
		var err error
		if id == "" {
			if id, err = w.create(ctx, j, c, image); err != nil {
				return commit, err
			}
		} else if err = w.prepare(ctx, j, &spec.Instance{Container: c, TerminationLog: terminationLog}); err != nil {
			// The container may have been created long ago, and its files removed since.
			return commit, w.startFailure(j, "CreateContainerConfigError", err)
		}
		if ctx.Err() != nil {
			return commit, ctx.Err()
		}
		if w.Resources != nil {
			w.Resources.Started(ctx, j.pod, c, id)
		}

		if note.PostStartPending = hasPostStart(c); note.PostStartPending {
			w.markHookDue(c.Name, id)
		}
		call, cancel := j.committed(w.CallTimeout)
		defer cancel()
		if _, err := w.Runtime.StartContainer(call, &rt.StartContainerRequest{ContainerId: id}); err != nil {
			note.StartRefused, note.Unstartable = judgeStart(err, j.ID != "", retry)
			ran = note.StartRefused
			return commit, w.startFailure(j, "RunContainerError", err)
		}
		ran = true
		w.tell(j.pod, c.Name, "Started", "Started container %s", c.Name)
		if err := logs.Link(w.LogLinksDir, j.pod, c.Name, id, w.logPath(j)); err != nil {
			w.log.Warn("Cannot link a container's log", "container", c.Name, "err", err)
		} else {
			note.LogLinked = true
		}

		if hasPostStart(c) {
			// The hook may take minutes, in which the process must be watched like any other.
			w.notify(runtimeChanged)
			note.PostStartPending, note.PostStartError = false, w.postStart(ctx, j, c, id)
		}
		return commit, nil
	}
}

// judgeStart says what a failed start means. A container that was found may still be in
// the hands of the call that left it, however long ago. So its failure is never a verdict:
// at most it is replaced, and the fresh one gets a verdict of its own.
func judgeStart(err error, found, retry bool) (refused, unstartable bool) {
	if cri.Interrupted(err) || cri.StartUnderWay(err) {
		return false, false
	}
	return !found, !found || retry
}

func (w *worker) startFailure(j job, reason string, err error) error {
	if errors.Is(err, context.Canceled) || cri.NameReserved(err) || cri.StartUnderWay(err) {
		return err
	}
	w.Metrics.containerFailed(j, reason)
	w.warn(j.pod, j.Container, "Failed", "Error: %s", cri.Message(err))
	return &waitError{reason: reason, message: cri.Message(err)}
}

func (w *worker) logPath(j job) string {
	return filepath.Join(spec.PodLogDir(w.Spec.PodLogsDir, j.pod.Namespace, j.pod.Name, w.uid), spec.LogPath(j.Container, j.Attempt))
}

func (w *worker) create(ctx context.Context, j job, c *v1.Container, image *rt.Image) (string, error) {
	instance := spec.Instance{Container: c, Attempt: j.Attempt, Image: image}
	request, err := w.createRequest(ctx, j, &instance)
	reason := "CreateContainerConfigError"
	if err == nil {
		call, cancel := j.committed(w.CallTimeout)
		defer cancel()
		var reply *rt.CreateContainerResponse
		if reply, err = w.Runtime.CreateContainer(call, request); err == nil {
			w.tell(j.pod, c.Name, "Created", "Created container: %s", c.Name)
			if names := spec.EmptyAddresses(j.pod, c); len(names) > 0 {
				w.warn(j.pod, c.Name, "PodIPUnknown", "The Node has no address yet, so these variables of container %s are empty: %s", c.Name, strings.Join(names, ", "))
			}
			return reply.GetContainerId(), nil
		}
		reason = "CreateContainerError"
	}
	// After an interrupted call the container may exist, and need its file.
	if instance.TerminationLog != "" && !cri.Interrupted(err) {
		_ = os.Remove(instance.TerminationLog) // at worst it goes with the pod's folder
	}
	return "", w.startFailure(j, reason, err)
}

// createRequest completes an instance, makes the files that it needs, and returns the call that creates it.
func (w *worker) createRequest(ctx context.Context, j job, instance *spec.Instance) (*rt.CreateContainerRequest, error) {
	node, c := w.specNode(), instance.Container
	described, _, err := w.describe(ctx, j, j.sandbox.Attempt)
	if err != nil {
		return nil, err
	}
	if err := w.prepare(ctx, j, instance); err != nil {
		return nil, err
	}
	if instance.TargetID, err = debugTarget(j); err != nil {
		return nil, err
	}
	if c.TerminationMessagePath != "" {
		if instance.TerminationLog, err = newTerminationLog(w.podPath("containers", c.Name)); err != nil {
			return nil, err
		}
	}

	request := &rt.CreateContainerRequest{PodSandboxId: j.sandbox.ID}
	if request.SandboxConfig, err = spec.Sandbox(node, described); err != nil {
		return nil, err
	}
	if request.Config, err = spec.Container(node, described, *instance); err != nil {
		return nil, err
	}
	return request, w.equip(ctx, j.pod, c, request.Config)
}

// prepare gives an instance its variables and mounts, and makes sure of every file that it is started on.
func (w *worker) prepare(ctx context.Context, j job, instance *spec.Instance) error {
	c := instance.Container
	// A static pod may be the API server, and cannot wait for it.
	services, err := w.Cluster.Services(ctx, !w.static)
	if err != nil {
		return err
	}
	if instance.Env, err = spec.Environment(ctx, w.specNode(), j.pod, c, services, w.Objects); err != nil {
		return err
	}
	if instance.Mounts, instance.Devices, err = w.Volumes.Mounts(ctx, j.pod, c, spec.EnvMap(instance.Env)); err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(w.podPath("containers", c.Name), 0o750), os.MkdirAll(filepath.Dir(w.logPath(j)), 0o755)); err != nil {
		return err
	}
	if instance.HostsFile, err = w.writeHosts(j.pod); err != nil || instance.TerminationLog == "" {
		return err
	}
	return writeMounted(instance.TerminationLog, nil, 0o666)
}

// debugTarget returns the container whose processes an ephemeral container asks to see, or "".
func debugTarget(j job) (string, error) {
	for _, c := range j.pod.Spec.EphemeralContainers {
		if c.Name != j.Container || c.TargetContainerName == "" {
			continue
		}
		for _, run := range j.held.Containers {
			if run.Name == c.TargetContainerName {
				return run.ID, nil
			}
		}
		return "", fmt.Errorf("target container %s has not been started", c.TargetContainerName)
	}
	return "", nil
}
