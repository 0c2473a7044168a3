package pod

import (
	"context"
	"log/slog"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
	"keelson/internal/wake"
)

// housekeepingDelay keeps the checks clear of the agent's start, and spaces them out on a runtime that is listed every second.
const housekeepingDelay = 10 * time.Second

// housekeep follows each list of the runtime with a look at what no event tells of. It wakes only a worker that has work to do.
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

// rotateWithoutWorker has the logs of the pods that have no worker rotated, as after a start
// during an outage. rotated holds those pods, until a worker has taken over or they are gone.
func (p *Pool) rotateWithoutWorker(ctx context.Context, rotated map[types.UID]cri.Pod) {
	p.mu.Lock()
	for uid, resident := range p.runtimePods {
		if _, known := rotated[uid]; !known && resident.Live && p.workers[uid] == nil {
			rotated[uid] = cri.Pod{}
		}
	}
	p.mu.Unlock()
	for uid, before := range maps.Clone(rotated) {
		w := p.worker(uid)
		held, err := cri.Observe(ctx, p.deps.Runtime, uid, before)
		if err != nil {
			slog.Debug("Cannot read a pod from the runtime", "uid", uid, "err", err)
			continue
		}
		for _, run := range before.Containers {
			if !findRun(held, run.ID).Running() {
				p.deps.Logs.Forget(run.ID)
			}
		}
		rotated[uid] = held
		done := true
		for _, run := range held.Containers {
			if run.Running() && w == nil {
				p.deps.Logs.Track(run.ID, run.LogPath)
			}
			// A worker forgets the logs that it has seen running.
			done = done && (!run.Running() || w != nil && findRun(w.snapshot.Load().runtime, run.ID).Running())
		}
		if done {
			delete(rotated, uid)
		}
	}
}
