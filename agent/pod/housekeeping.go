package pod

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/poddir"
	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/internal/wake"
)

// housekeepingDelay keeps housekeeping out of the agent's start,
// and limits its rate if the runtime is listed every second.
const housekeepingDelay = 10 * time.Second

// housekeep runs after each list of the runtime, and checks what
// causes no event. It wakes only the workers that have work to do.
func (p *Pool) housekeep(ctx context.Context) {
	rotated := map[types.UID]cri.Pod{}
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.listed:
		}
		if !wake.Sleep(ctx, housekeepingDelay, nil) {
			return
		}
		for _, w := range p.allWorkers() {
			if w.lacksFiles() {
				w.notify(filesMissing)
			}
		}
		p.rotateWithoutWorker(ctx, rotated)
	}
}

// rotateWithoutWorker keeps log rotation going for running pods that have no worker, as when the agent has started
// while the API server is down. rotated holds those pods, until a worker has taken over or they are gone.
func (p *Pool) rotateWithoutWorker(ctx context.Context, rotated map[types.UID]cri.Pod) {
	p.mu.Lock()
	for uid, listed := range p.runtimePods {
		if _, known := rotated[uid]; !known && listed.SandboxReady && p.workers[uid] == nil {
			rotated[uid] = cri.Pod{}
		}
	}
	p.mu.Unlock()
	for uid, before := range maps.Clone(rotated) {
		w := p.worker(uid)
		observed, err := cri.Observe(ctx, p.deps.Runtime, uid, before)
		if err != nil {
			slog.Debug("Cannot read a pod from the runtime", "uid", uid, "err", err)
			continue
		}
		for _, instance := range before.Containers {
			if !plan.Instance(observed, instance.ID).Running() {
				p.deps.Logs.Forget(instance.ID)
			}
		}
		rotated[uid] = observed
		done := true
		for _, instance := range observed.Containers {
			if instance.Running() && w == nil {
				p.deps.Logs.Track(instance.ID, instance.LogPath)
			}
			// The worker takes over the log of each instance that it has seen running.
			done = done && (!instance.Running() || w != nil && plan.Instance(w.snapshot.Load().runtime, instance.ID).Running())
		}
		if done {
			delete(rotated, uid)
		}
	}
}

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
