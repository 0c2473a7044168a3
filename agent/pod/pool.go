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
	machine   *Machine
	manifests Manifests
	ledger    *ledger
	// synced is sent when the runtime and both sources have all been heard.
	synced  wake.Signal
	settled chan struct{}
	running sync.WaitGroup

	mu sync.Mutex
	// ctx is nil until Run is called.
	ctx       context.Context
	workers   map[types.UID]*worker
	api       map[types.UID]*v1.Pod
	mirrors   map[types.NamespacedName]*v1.Pod
	apiSynced bool
	// apiRecalled lets the pods in api run, although it may lack some.
	apiRecalled bool
	// static and residents are nil until they are known.
	static    map[types.UID]*v1.Pod
	residents map[types.UID]cri.Resident
}

// NewPool returns a pool that knows no pod yet. The machine must be complete when Run is called.
func NewPool(machine *Machine, manifests Manifests) *Pool {
	return &Pool{
		machine: machine, manifests: manifests, synced: wake.New(), settled: make(chan struct{}),
		ledger:  newLedger(&machine.Settings, machine.Node.Current),
		workers: map[types.UID]*worker{},
		api:     map[types.UID]*v1.Pod{},
		mirrors: map[types.NamespacedName]*v1.Pod{},
	}
}

// Run works until ctx ends, and then lets the calls in flight finish.
func (p *Pool) Run(ctx context.Context) error {
	p.change(func() { p.ctx = ctx })
	select {
	case <-p.synced:
		p.sweep()
		close(p.settled)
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
	if !p.open() {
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
			hired = append(hired, p.hire(spec, p.static[uid] != nil, p.residents[uid].Live))
		}
	}
	for _, w := range hired {
		p.reconcile(w.uid)
		p.launch(w)
	}
	p.mirror()
	if p.apiSynced && p.static != nil {
		p.synced.Send()
	}
}

// open reports whether workers may start.
func (p *Pool) open() bool { return p.ctx != nil && p.ctx.Err() == nil && p.residents != nil }

// source returns a pod's spec and the API's copy of it. Either may be nil.
func (p *Pool) source(uid types.UID) (spec, stored *v1.Pod) {
	spec, stored = p.static[uid], p.api[uid]
	if spec != nil {
		if stored = p.mirrors[nameOf(spec)]; stored != nil && stored.Annotations[podspec.MirrorAnnotation] != spec.Annotations[podspec.HashAnnotation] {
			stored = nil
		}
	} else if p.apiSynced || p.apiRecalled {
		spec = stored
	}
	return spec, stored
}

// reconcile makes one pod's worker match its source.
func (p *Pool) reconcile(uid types.UID) {
	spec, stored := p.source(uid)
	switch w := p.workers[uid]; {
	case w == nil && spec != nil && p.open():
		w = p.hire(spec, p.static[uid] != nil, p.residents[uid].Live)
		w.update(spec, stored)
		p.launch(w)
	case w != nil && spec == nil:
		w.dismiss()
	case w != nil:
		w.update(spec, stored)
	}
}

func (p *Pool) hire(pod *v1.Pod, static, live bool) *worker {
	w := newWorker(p.machine, p.ledger, pod, static, live)
	p.workers[pod.UID] = w
	return w
}

func (p *Pool) launch(w *worker) {
	ctx := p.ctx
	p.running.Go(func() {
		if !w.run(ctx) {
			return
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.workers, w.uid)
		delete(p.residents, w.uid)
		p.ledger.close(w.uid)
		// A manifest that was put back has the same UID again.
		p.reconcile(w.uid)
		if w.static {
			p.mirror()
		}
	})
}

func (p *Pool) mirror() {
	if p.apiSynced && p.static != nil {
		// The mirror of a pod that is held for its broken manifest stays as it is.
		mirrors := slices.DeleteFunc(slices.Collect(maps.Values(p.mirrors)), func(mirror *v1.Pod) bool {
			return p.manifests.Holds(mirror.Namespace, mirror.Name) && !p.hasStatic(nameOf(mirror))
		})
		p.manifests.Mirror(slices.Collect(maps.Values(p.static)), mirrors)
	}
}

func (p *Pool) hasStatic(name types.NamespacedName) bool {
	for _, pod := range p.static {
		if nameOf(pod) == name {
			return true
		}
	}
	return false
}

// APIChanged takes one change to the API's pods on this node. Either may be nil.
func (p *Pool) APIChanged(before, after *v1.Pod) {
	if before != nil && after != nil && before.UID != after.UID {
		p.APIChanged(before, nil)
	}
	pod := after
	if after == nil {
		pod = before
	}
	if podspec.IsMirror(pod) {
		p.change(func() { set(p.mirrors, nameOf(pod), after) })
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	set(p.api, pod.UID, after)
	p.reconcile(pod.UID)
}

func set[K comparable](pods map[K]*v1.Pod, key K, pod *v1.Pod) {
	if pod == nil {
		delete(pods, key)
	} else {
		pods[key] = pod
	}
}

// APIRecalled says that APIChanged has been told of the pods that were last known.
// They may run, but nothing is taken for an orphan until APISynced.
func (p *Pool) APIRecalled() { p.change(func() { p.apiRecalled = true }) }

// APISynced says that APIChanged has been told of every pod.
func (p *Pool) APISynced() { p.change(func() { p.apiSynced = true }) }

// SetStatic takes the whole set of static pods.
func (p *Pool) SetStatic(pods []*v1.Pod) {
	p.change(func() {
		p.static = make(map[types.UID]*v1.Pod, len(pods))
		for _, pod := range pods {
			p.static[pod.UID] = pod
		}
	})
}

// Listed implements cri.Listener.
func (p *Pool) Listed(residents map[types.UID]cri.Resident) {
	residents = maps.Clone(residents)
	p.mu.Lock()
	first := p.residents == nil
	if !first {
		p.residents = residents
		p.adoptOrphans()
	}
	p.mu.Unlock()
	if first {
		p.change(func() { p.residents = residents })
	}
}

// Changed implements cri.Listener.
func (p *Pool) Changed(uid types.UID) {
	if w := p.worker(uid); w != nil {
		w.notify(runtimeChanged)
	}
}

// NodeChanged tells every pod that the node's network or addresses have changed.
func (p *Pool) NodeChanged() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.workers {
		w.notify(nodeChanged)
	}
}

// Pods returns the pods that have a spec, each with its current status.
func (p *Pool) Pods() []*v1.Pod {
	p.mu.Lock()
	defer p.mu.Unlock()
	var pods []*v1.Pod
	for _, w := range p.workers {
		if view := w.view.Load(); !view.gone {
			pods = append(pods, view.pod)
		}
	}
	slices.SortFunc(pods, func(a, b *v1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return pods
}

// Pod finds one of Pods by name.
func (p *Pool) Pod(namespace, name string) (*v1.Pod, bool) {
	for _, pod := range slices.Backward(p.Pods()) {
		if pod.Namespace == namespace && pod.Name == name {
			return pod, true
		}
	}
	return nil, false
}

// SandboxID returns the sandbox that a pod runs in.
func (p *Pool) SandboxID(uid types.UID) (string, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if w := p.workers[uid]; w != nil {
		id := w.view.Load().sandboxID
		return id, id != ""
	}
	return "", false
}

// seenFormat is that of the annotation that says when the node first saw a pod.
const seenFormat = "2006-01-02T15:04:05.000000000Z07:00"

// fromAPI marks a pod as the API's, whatever its own annotations claim.
func fromAPI(pod *v1.Pod, seen time.Time) *v1.Pod {
	marked := *pod
	marked.Annotations = make(map[string]string, len(pod.Annotations)+2)
	maps.Copy(marked.Annotations, pod.Annotations)
	marked.Annotations[podspec.SourceAnnotation] = podspec.SourceAPI
	marked.Annotations[podspec.SeenAnnotation] = seen.Format(seenFormat)
	return &marked
}
