package pod

import (
	"context"
	"log/slog"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/cri"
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
