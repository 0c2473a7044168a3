package pod

import (
	"context"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/internal/steps"
)

// observeRuntime reads the pod from the runtime, and forgets the instances and sandboxes that it no longer has.
func (w *worker) observeRuntime(ctx context.Context) error {
	s := &w.state
	_, recorder := steps.Record(ctx, "runtime", "")
	w.runtimeRead.Store(recorder)
	observed, err := cri.Observe(ctx, w.deps.Runtime, w.uid, s.Runtime)
	recorder.End(err)
	if err != nil {
		return err
	}
	for _, instance := range observed.Containers {
		if instance.Exited() && !slices.Contains(s.Runtime.Containers, instance) {
			if message := w.dir.TerminationMessage(instance); instance.Message != "" && message != "" {
				instance.Message += ": " + message
			} else {
				instance.Message += message
			}
		}
	}
	for _, sandbox := range observed.Sandboxes {
		if sandbox.Ready && !slices.Contains(s.Runtime.Sandboxes, sandbox) {
			if err := w.deps.UserNamespaces.Adopt(w.uid, sandbox.UserNamespace); err != nil {
				w.log.Warn("Cannot record the pod's user namespace", "err", err)
			}
		}
	}
	s.Runtime, w.stale = observed, false
	removed := func(id string) bool {
		return plan.Instance(observed, id) == nil && !slices.ContainsFunc(observed.Sandboxes, func(s *cri.Sandbox) bool { return s.ID == id })
	}
	maps.DeleteFunc(s.Local, func(id string, _ plan.LocalState) bool { return removed(id) })
	maps.DeleteFunc(s.Failures, func(_ plan.Key, f plan.Failure) bool { return f.Action.ID != "" && removed(f.Action.ID) })
	return nil
}

// observeSpec tries to admit the pod, and brings the spec, the allocation and the time in the state up to date.
func (w *worker) observeSpec(ctx context.Context, in updates) status.Resize {
	s, deps := &w.state, w.deps
	if !s.Admitted && w.allocator.Admit(w.uid, deps.Node.Current(), false) {
		w.allocator.Admit(w.uid, deps.Node.Refresh(ctx), true)
	}
	allocated := w.allocator.Get(w.uid)
	pod := allocated.Pod
	if len(pod.Spec.Containers) == 0 {
		pod = specFromRuntime(pod, s.Runtime)
	}
	if s.Pod == nil || changesVolumes(s.Pod, pod) || allocated.Admitted != s.Admitted {
		s.VolumeChanges++
		if allocated.Admitted && !in.gone && !podspec.IsTerminal(s.Last.Phase) {
			deps.Objects.Track(pod, func() { w.notify(objectsChanged) })
		}
	}
	if s.Pod != nil && !plan.SamePodSize(s.Pod, pod) {
		clear(s.BackOffs) // the new resources may be what a crashing container lacked
		retryNow(s, plan.Resize, plan.SetCgroup)
	}

	if w.adopted && in.stored != nil {
		w.adopted = false
		if w.static && in.stored.Status.StartTime != nil && !podspec.IsTerminal(in.stored.Status.Phase) {
			// The mirror pod is the only record of the probes' earlier results. Restart the probes from it.
			s.Last = in.stored.Status
			deps.Probes.Sync(w.uid, nil, false, nil)
		}
	}
	if podspec.IsTerminal(pod.Status.Phase) && !podspec.IsTerminal(s.Last.Phase) {
		s.Last.Phase, s.Last.Reason, s.Last.Message = pod.Status.Phase, pod.Status.Reason, pod.Status.Message
	}
	if s.Eviction == nil && allocated.Eviction != nil && allocated.Eviction.Rejected {
		deps.Resources.Rejected(pod, allocated.Eviction.Reason)
	}
	s.Pod, s.Admitted, s.Eviction, s.Gone, s.Now = pod, allocated.Admitted, allocated.Eviction, in.gone, time.Now()
	if s.Admitted && w.admittedAt.IsZero() {
		w.admittedAt = s.Now
	}
	s.NeedsDevices = podspec.HasClaims(pod) || deps.Resources.Needs(pod)
	w.rejectIfLostWithPlugin()
	// The exemption of a pod on the host's network would be the whole node's.
	s.SocketHookOptOut = deps.SocketHook != nil && !pod.Spec.HostNetwork && pod.Annotations[actions.SocketHookAnnotation] == "false"
	s.VolumesDue = s.VolumesSynced != s.VolumeChanges || !s.RefreshVolumesAt.IsZero() && !s.Now.Before(s.RefreshVolumesAt)
	if s.Termination() != nil {
		if !s.Terminating && deps.Endpoints != nil && deps.Endpoints.IsEndpoint(w.uid) {
			s.EndpointTimeout = deps.EndpointTimeout
		}
		s.Terminating = true
		// This must precede the terminal status, or a replacement that the scheduler then sends would be rejected.
		w.allocator.MarkTerminating(w.uid)
		if s.Stopped() && !mapsHostPorts(pod) && !s.NeedsDevices {
			w.allocator.Release(w.uid)
		}
	}
	return allocated.Resize
}

// specFromRuntime rebuilds enough of an orphan's spec, from its containers' annotations,
// to stop them with their preStop hooks and grace period.
func specFromRuntime(pod *v1.Pod, observed cri.Pod) *v1.Pod {
	rebuilt := *pod
	for _, instance := range observed.Containers {
		if c, _ := podspec.Container(&rebuilt, instance.Name); c == nil {
			rebuilt.Spec.Containers = append(rebuilt.Spec.Containers,
				v1.Container{Name: instance.Name, Ports: instance.Ports, Lifecycle: &v1.Lifecycle{PreStop: instance.PreStop}})
			rebuilt.Spec.TerminationGracePeriodSeconds = instance.GracePeriod
		}
	}
	return &rebuilt
}

// mapsHostPorts reports whether a pod holds ports of the node for as long as it has a network.
func mapsHostPorts(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if !pod.Spec.HostNetwork && slices.ContainsFunc(c.Ports, func(port v1.ContainerPort) bool { return port.HostPort != 0 }) {
			return true
		}
	}
	return false
}

// changesVolumes reports whether a new version of a pod may need other volumes or other files in them.
func changesVolumes(before, after *v1.Pod) bool {
	return before != after && (before.Generation != after.Generation || !plan.SamePodSize(before, after) ||
		len(before.Spec.EphemeralContainers) != len(after.Spec.EphemeralContainers) ||
		!maps.Equal(before.Labels, after.Labels) || !maps.Equal(before.Annotations, after.Annotations))
}
