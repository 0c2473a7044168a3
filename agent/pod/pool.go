package pod

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/internal/wake"
)

// remountInterval spaces out the volumes of the pods that are found running. Each needs a new
// token, and all at once they would keep the node and the API server from a new pod.
const remountInterval = 20 * time.Millisecond

// Manifests is the static pods' side of the world.
type Manifests interface {
	// Holds reports whether a static pod must be left alone although it has no spec.
	Holds(namespace, name string) bool
	// Mirror says which static pods there are, and which mirror pods the API has.
	Mirror(static, mirrors []*v1.Pod)
}

// A Pool keeps one worker for each pod that a source asks for, and for each that
// no source wants but that left something on the node.
type Pool struct {
	deps      *Dependencies
	manifests Manifests
	ledger    *ledger
	// synced is sent when the runtime and both sources have all been heard.
	synced wake.Signal
	// listed is sent after each list of the runtime.
	listed  wake.Signal
	ready   chan struct{}
	running sync.WaitGroup

	mu sync.Mutex
	// ctx is nil until Run is called.
	ctx       context.Context
	workers   map[types.UID]*worker
	api       map[types.UID]*v1.Pod
	mirrors   map[types.NamespacedName]*v1.Pod
	apiSynced bool
	// apiRestored lets the pods in api run, although it may lack some.
	apiRestored bool
	// static and residents are nil until they are known.
	static      map[types.UID]*v1.Pod
	runtimePods map[types.UID]cri.Resident
}

// NewPool returns a pool that knows no pod yet. It takes changes from its sources, and answers lookups, before it runs.
func NewPool() *Pool {
	return &Pool{
		synced: wake.New(), listed: wake.New(), ready: make(chan struct{}),
		ledger:  newLedger(nil, nil),
		workers: map[types.UID]*worker{},
		api:     map[types.UID]*v1.Pod{},
		mirrors: map[types.NamespacedName]*v1.Pod{},
	}
}

// Run works until ctx ends, and then lets the calls in flight finish.
func (p *Pool) Run(ctx context.Context, deps Dependencies) error {
	p.change(func() {
		p.ctx, p.deps, p.manifests = ctx, &deps, deps.Manifests
		p.ledger.settings, p.ledger.node = &deps.Settings, deps.Node.Current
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

// change applies an edit that may concern any pod.
func (p *Pool) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit()
	if !p.canStartWorkers() {
		return
	}
	// Every account is opened before any pod is admitted or resized, so that each
	// is judged against the truth.
	for uid := range p.workers {
		p.reconcile(uid)
	}
	p.adoptOrphans()
	var hired []*worker
	for _, uid := range slices.Concat(slices.Collect(maps.Keys(p.static)), slices.Collect(maps.Keys(p.api))) {
		if spec, _ := p.source(uid); spec != nil && p.workers[uid] == nil {
			hired = append(hired, p.addWorker(spec, p.static[uid] != nil, p.runtimePods[uid].Live))
		}
	}
	turn := time.Now()
	for _, w := range hired {
		if w.adopted {
			w.state.MountAfter, turn = turn, turn.Add(remountInterval)
		}
		p.reconcile(w.uid)
		p.startWorker(w)
	}
	p.syncMirrorPods()
	if p.apiSynced && p.static != nil {
		p.synced.Send()
	}
}

// canStartWorkers reports whether workers may start.
func (p *Pool) canStartWorkers() bool {
	return p.ctx != nil && p.ctx.Err() == nil && p.runtimePods != nil
}

// source returns a pod's spec and the API's copy of it. Either may be nil.
func (p *Pool) source(uid types.UID) (spec, stored *v1.Pod) {
	spec, stored = p.static[uid], p.api[uid]
	if spec != nil {
		if stored = p.mirrors[nameOf(spec)]; stored != nil && stored.Annotations[podspec.MirrorAnnotation] != spec.Annotations[podspec.HashAnnotation] {
			stored = nil
		}
	} else if p.apiSynced || p.apiRestored {
		spec = stored
	}
	return spec, stored
}

// reconcile makes one pod's worker match its source.
func (p *Pool) reconcile(uid types.UID) {
	spec, stored := p.source(uid)
	switch w := p.workers[uid]; {
	case w == nil && spec != nil && p.canStartWorkers():
		w = p.addWorker(spec, p.static[uid] != nil, p.runtimePods[uid].Live)
		w.update(spec, stored)
		p.startWorker(w)
	case w != nil && spec == nil:
		w.markGone()
	case w != nil:
		w.update(spec, stored)
	}
}

func (p *Pool) addWorker(pod *v1.Pod, static, live bool) *worker {
	w := newWorker(p.deps, p.ledger, pod, static, live)
	p.workers[pod.UID] = w
	return w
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
		p.ledger.close(w.uid)
		// A manifest that was put back has the same UID again.
		p.reconcile(w.uid)
		if w.static {
			p.syncMirrorPods()
		}
	})
}
