package pod

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
	"keelson/internal/podspec"
)

// APIChanged takes one change to the API's pods on this node. Either may be nil.
func (p *Pool) APIChanged(before, after *v1.Pod) {
	if before != nil && after != nil && before.UID != after.UID {
		p.APIChanged(before, nil)
	}
	pod := cmp.Or(after, before)
	if podspec.IsMirror(pod) {
		p.change(func() { set(p.mirrors, podspec.Name(pod), after) })
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	set(p.api, pod.UID, after)
	p.reconcile(pod.UID)
}

// set deletes the key if pod is nil.
func set[K comparable](pods map[K]*v1.Pod, key K, pod *v1.Pod) {
	if pod == nil {
		delete(pods, key)
	} else {
		pods[key] = pod
	}
}

// APIRestored says that APIChanged has been given the pods from the offline store. They may run, but no pod counts
// as an orphan until APISynced.
func (p *Pool) APIRestored() { p.change(func() { p.apiRestored = true }) }

// APISynced says that APIChanged has been given every pod of the API server's first list.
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
func (p *Pool) Listed(pods map[types.UID]cri.ListedPod) {
	defer p.listed.Send()
	pods = maps.Clone(pods)
	p.mu.Lock()
	first := p.runtimePods == nil
	if !first {
		p.runtimePods = pods
		p.adoptOrphans()
	}
	p.mu.Unlock()
	if first {
		p.change(func() { p.runtimePods = pods })
	}
}

// Changed implements cri.Listener.
func (p *Pool) Changed(uid types.UID) { p.notify(uid, runtimeChanged) }

func (p *Pool) notify(uid types.UID, what changes) {
	if w := p.worker(uid); w != nil {
		w.notify(what)
	}
}

// NodeChanged tells every pod that the node's network or addresses have changed.
func (p *Pool) NodeChanged() {
	for _, w := range p.allWorkers() {
		w.notify(nodeChanged)
	}
}

// syncMirrorPods passes the static pods and the mirror pods to Manifests, once both are known. The caller holds the lock.
func (p *Pool) syncMirrorPods() {
	if p.apiSynced && p.static != nil {
		static := slices.Collect(maps.Values(p.static))
		// A static pod whose manifest is invalid keeps running, and keeps its mirror pod.
		mirrors := slices.DeleteFunc(slices.Collect(maps.Values(p.mirrors)), func(mirror *v1.Pod) bool {
			sameName := func(pod *v1.Pod) bool { return podspec.Name(pod) == podspec.Name(mirror) }
			return p.deps.Manifests.Holds(mirror.Namespace, mirror.Name) && !slices.ContainsFunc(static, sameName)
		})
		// One whose manifest has gone keeps its mirror pod until it has stopped, but gets no new one.
		// Its successor starts as soon as its containers have exited, and must not wait for a clean-up that may be stuck.
		for uid, w := range p.workers {
			if !w.static || p.static[uid] != nil {
				continue
			}
			v := w.snapshot.Load()
			succeeds := func(pod *v1.Pod) bool { return p.static[pod.UID] != nil && podspec.Name(pod) == podspec.Name(v.pod) }
			if !v.goneAndStopped() || !slices.ContainsFunc(static, succeeds) {
				stopping := &v1.Pod{ObjectMeta: v.pod.ObjectMeta}
				stopping.DeletionTimestamp = new(metav1.Now())
				static = append(static, stopping)
			}
		}
		p.deps.Manifests.Mirror(static, mirrors)
	}
}

// syncMirrorPodsOnStop waits for a static pod to stop for good, which may free its mirror pod's name. The caller holds the lock.
func (p *Pool) syncMirrorPodsOnStop(w *worker) {
	ctx := p.ctx
	p.running.Go(func() {
		if w.await(ctx, (*snapshot).goneAndStopped) == nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.syncMirrorPods()
		}
	})
}
