package pod

import (
	"context"
	"log/slog"
	"sync"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/cri/logs"
)

// A containerMonitor has the log of each running instance linked and rotated, and reports OOM kills in it.
type containerMonitor struct {
	deps *Dependencies
	log  *slog.Logger
	// watched holds, by instance ID, the function that stops its watch.
	watched    map[string]context.CancelFunc
	goroutines sync.WaitGroup
}

// sync watches every running instance of the pod, also one that the status does not show.
func (m *containerMonitor) sync(ctx context.Context, s *plan.State) {
	for _, instance := range s.Runtime.Containers {
		if instance.Running() && m.watched[instance.ID] == nil {
			m.watch(ctx, s.Pod, instance, s.Local[instance.ID].LogLinked)
		}
	}
	for id, stop := range m.watched {
		if !plan.Instance(s.Runtime, id).Running() {
			stop()
			m.deps.Logs.Forget(id)
			delete(m.watched, id)
		}
	}
}

func (m *containerMonitor) watch(ctx context.Context, pod *v1.Pod, instance *cri.Container, linked bool) {
	ctx, m.watched[instance.ID] = context.WithCancel(ctx)
	m.deps.Logs.Track(instance.ID, instance.LogPath)
	// An agent that died just after the start made no link.
	if !linked {
		if err := logs.Link(m.deps.LogLinksDir, pod, instance.Name, instance.ID, instance.LogPath); err != nil {
			m.log.Warn("Cannot link a container's log", "container", instance.Name, "err", err)
		}
	}
	if m.deps.Spec.CgroupV2 && !m.deps.Spec.SingleProcessOOMKill {
		return // the kernel kills the whole container, whose status then shows the reason
	}
	m.goroutines.Go(func() {
		err := m.deps.Cgroups.WatchOOM(ctx, pod, instance.ID, func(int64) {
			actions.Events{EventRecorder: m.deps.Events}.Warning(pod, instance.Name, "ContainerOOM", "A process in container %s was killed for lack of memory", instance.Name)
		})
		if err != nil && ctx.Err() == nil {
			m.log.Debug("Cannot watch a container for OOM kills", "container", instance.Name, "err", err)
		}
	})
}
