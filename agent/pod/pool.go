package pod

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/allocation"
	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/internal/wake"
)

// remountInterval spaces out the volume refreshes of the pods that are found running. Each needs a new token, and
// all those requests at once would delay the start of a new pod.
const remountInterval = 20 * time.Millisecond

// A Pool keeps one worker for each pod from the API server or a manifest, and for each orphan: a pod that no
// source has, but that left something on the node.
type Pool struct {
	// Run sets these, before any worker starts.
	deps      *Dependencies
	allocator *allocation.Allocator
	actions   map[plan.Kind]actions.Action

	// rejectAll is set while the node takes no new pod.
	rejectAll atomic.Pointer[plan.Eviction]
	// synced is sent once the runtime, the API server's pods and the manifests have all been
	// listed. ready is closed after that, once every leftover has a worker.
	synced wake.Signal
	ready  chan struct{}
	// sourcesRead opens like synced, but also if the pods come from the offline store.
	sourcesRead *wake.Latch
	// listed is sent after each list of the runtime.
	listed  wake.Signal
	running sync.WaitGroup

	mu sync.Mutex
	// ctx is nil until Run is called.
	ctx       context.Context
	workers   map[types.UID]*worker
	api       map[types.UID]*v1.Pod
	mirrors   map[types.NamespacedName]*v1.Pod
	apiSynced bool
	// apiRestored is true if api was filled from the offline store. Those pods may run, but some may be missing.
	apiRestored bool
	// static is nil until the manifests have been read, and runtimePods until the runtime has been listed.
	static      map[types.UID]*v1.Pod
	runtimePods map[types.UID]cri.ListedPod
}

// NewPool returns a pool that knows no pod yet. It takes changes from its sources, and answers lookups, before it runs.
func NewPool() *Pool {
	return &Pool{
		synced: wake.New(), listed: wake.New(), ready: make(chan struct{}), sourcesRead: wake.NewLatch(),
		workers: map[types.UID]*worker{},
		api:     map[types.UID]*v1.Pod{},
		mirrors: map[types.NamespacedName]*v1.Pod{},
	}
}

// Run syncs pods until ctx ends, and then waits for the CRI calls in flight.
func (p *Pool) Run(ctx context.Context, deps Dependencies) error {
	allocator := allocation.New(allocation.Config{
		Policy: deps.Admission, Spec: deps.Spec, Gates: deps.Gates, Node: deps.Node.Current,
		Checkpointed: deps.Checkpoints.Recorded, RejectAll: p.rejectAll.Load,
	})
	p.change(func() {
		p.ctx, p.deps, p.allocator, p.actions = ctx, &deps, allocator, newActions(&deps, allocator, p.Changed)
	})
	p.running.Go(func() { p.housekeep(ctx) })
	select {
	case <-p.synced:
		p.adoptLeftovers()
		close(p.ready)
	case <-ctx.Done():
	}
	<-ctx.Done()
	p.change(func() {}) // no worker starts after this
	p.running.Wait()
	return nil
}

// change applies an edit under the pool's lock, and then reconciles every pod.
func (p *Pool) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit()
	if !p.canStartWorkers() {
		return
	}
	p.reconcile(slices.Collect(maps.Keys(p.workers))...)
	p.adoptOrphans()
	p.reconcile(slices.AppendSeq(slices.Collect(maps.Keys(p.static)), maps.Keys(p.api))...)
	p.syncMirrorPods()
	if p.apiSynced && p.static != nil {
		p.synced.Send()
	}
	if (p.apiSynced || p.apiRestored) && p.static != nil {
		p.sourcesRead.Open()
	}
}

func (p *Pool) canStartWorkers() bool {
	return p.ctx != nil && p.ctx.Err() == nil && p.runtimePods != nil
}

// source returns a pod's spec and the API's copy of it. Either may be nil.
func (p *Pool) source(uid types.UID) (spec, stored *v1.Pod) {
	spec, stored = p.static[uid], p.api[uid]
	if spec != nil {
		if stored = p.mirrors[podspec.Name(spec)]; stored != nil && stored.Annotations[podspec.MirrorAnnotation] != spec.Annotations[podspec.HashAnnotation] {
			stored = nil
		}
	} else if p.apiSynced || p.apiRestored {
		spec = stored
	}
	return spec, stored
}

// reconcile makes the workers of some pods match their source. All new workers are added
// before any is started, so that admission counts every pod that is already running.
func (p *Pool) reconcile(uids ...types.UID) {
	var added []*worker
	for _, uid := range uids {
		spec, stored := p.source(uid)
		switch w := p.workers[uid]; {
		case w == nil && spec != nil && p.canStartWorkers():
			added = append(added, p.addWorker(spec, p.static[uid] != nil, p.runtimePods[uid].SandboxReady))
		case w != nil && spec == nil:
			w.markGone()
		case w != nil:
			w.update(spec, stored)
		}
	}
	mountAt := time.Now()
	for _, w := range added {
		if w.adopted {
			w.state.MountAfter, mountAt = mountAt, mountAt.Add(remountInterval)
		}
		w.update(p.source(w.uid))
		p.startWorker(w)
	}
}

func (p *Pool) startWorker(w *worker) {
	ctx := p.ctx
	p.running.Go(func() {
		if !w.run(ctx) {
			return
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.workers, w.uid)
		delete(p.runtimePods, w.uid)
		p.allocator.Remove(w.uid)
		if spec := p.static[w.uid]; spec != nil && p.canStartWorkers() {
			p.restartStatic(spec, &w.state)
		}
		p.reconcile(w.uid)
		if w.static {
			p.syncMirrorPods()
		}
	})
}

// restartStatic starts a static pod whose manifest was put back while the pod stopped. It has the same UID, and
// keeps its mirror pod, so its restart counts go on. The caller holds the lock.
func (p *Pool) restartStatic(spec *v1.Pod, ended *plan.State) {
	w := p.addWorker(spec, true, false)
	w.state.LoggedAttempts = map[string]uint32{}
	for c := range podspec.Containers(spec) {
		w.state.LoggedAttempts[c.Name] = ended.NextAttempt(c.Name)
	}
	w.update(p.source(w.uid))
	p.startWorker(w)
}
